// Sales by month, as mongosh takes it.
db.example_orders.aggregate([
  {$match: {state: 'paid', placed: {$gte: ISODate('2026-01-01'), $lt: ISODate('2026-07-01')}}},
  {$group: {
    _id: {$dateToString: {date: '$placed', format: '%Y-%m'}},
    orders: {$sum: 1},
    cents: {$sum: '$cents'},
    largest: {$max: '$cents'},
  }},
  {$sort: {_id: 1}},
])
