// Queries in the shapes that public applications send, on the collections of dashboards.py.
// Each heading is: name, collection, and the project whose query has this shape.
// since, until, middle, sinceDay, untilDay, middleDay, month, team and site are its parameters.

//# agents-queue chats Rocket.Chat
[
  {$match: {kind: 'live', open: true, agent: {$exists: true}, team: team}},
  {$lookup: {from: 'teams', localField: 'team', foreignField: '_id', as: 'unit'}},
  {$unwind: {path: '$unit', preserveNullAndEmptyArrays: true}},
  {$lookup: {from: 'people', localField: 'agent.id', foreignField: '_id', as: 'person'}},
  {$addFields: {person: {$filter: {input: '$person', cond: {$ne: ['$$this.presence', 'away']}}}}},
  {$unwind: '$person'},
  {$group: {_id: {who: '$person.name', presence: '$person.presence', unit: '$unit.title'}, n: {$sum: 1}}},
  {$sort: {n: -1, _id: 1}},
  {$limit: 5},
]

//# abandoned-chats chats Rocket.Chat
[
  {$match: {kind: 'live', 'timing.idle': {$gte: 120}, at: {$gte: since}, ended: {$lte: until}}},
  {$group: {_id: {none: null, team: '$team'}, abandoned: {$sum: 1}}},
  {$project: {_id: {$ifNull: ['$_id.team', null]}, abandoned: 1}},
]

//# abandoned-share chats Rocket.Chat
[
  {$match: {kind: 'live', at: {$gte: since, $lte: until}}},
  {$group: {
    _id: {none: null, team: '$team'},
    all: {$sum: 1},
    left: {$sum: {$cond: [{$and: [{$ifNull: ['$timing.idle', false]}, {$gte: ['$timing.idle', 120]}]}, 1, 0]}},
  }},
  {$project: {percent: {$floor: {$divide: [{$multiply: [100, '$left']}, '$all']}}}},
]

//# waiting-time chats Rocket.Chat
[
  {$match: {kind: 'live', at: {$gte: since, $lte: until}, unanswered: {$ne: true}, team: team}},
  {$group: {_id: '$team', n: {$sum: 1}, waited: {$sum: '$timing.reply.first'}}},
  {$project: {seconds: {$divide: ['$waited', '$n']}}},
]

//# service-time chats Rocket.Chat
[
  {$match: {kind: 'live', at: {$gte: since, $lte: until}, ended: {$exists: true}, 'agent.id': {$exists: true}}},
  {$group: {_id: {team: '$team'}, n: {$sum: 1}, seconds: {$sum: {$divide: [{$subtract: ['$ended', '$at']}, 1000]}}}},
  {$set: {mean: {$divide: ['$seconds', '$n']}}},
]

//# reply-times chats Rocket.Chat
[
  {$match: {kind: 'live', at: {$gte: since, $lte: until}}},
  {$group: {
    _id: null,
    total: {$sum: '$timing.reply.mean'},
    timed: {$sum: {$cond: [{$ifNull: ['$timing.reply.mean', false]}, 1, 0]}},
    slowest: {$max: '$timing.reply.first'},
  }},
]

//# open-chats-count chats Rocket.Chat
db.chats.countDocuments({
  kind: 'live',
  'timing.length': {$exists: false},
  $or: [{paused: {$exists: false}}, {paused: {$exists: true, $eq: false}}],
  agent: {$exists: true},
  at: {$gte: since, $lte: until},
})

//# closed-by-agent chats Rocket.Chat
[
  {$match: {kind: 'live', open: {$exists: false}, 'agent.id': {$exists: true}, at: {$gte: since}, ended: {$lte: until}}},
  {$group: {_id: '$agent.login', n: {$sum: 1}}},
]

//# open-by-team chats Rocket.Chat
[
  {$match: {kind: 'live', open: true, team: {$exists: true}, at: {$gte: since, $lte: until}}},
  {$lookup: {from: 'teams', localField: 'team', foreignField: '_id', as: 'unit'}},
  {$unwind: {path: '$unit', preserveNullAndEmptyArrays: true}},
  {$group: {_id: {id: '$unit._id', title: '$unit.title'}, n: {$sum: 1}}},
]

//# messages-per-chat chats Rocket.Chat
[
  {$match: {kind: 'live', at: {$gte: since, $lte: until}}},
  {$lookup: {from: 'notes', localField: '_id', foreignField: 'chat', as: 'said'}},
  {$addFields: {said: {$filter: {input: '$said', as: 'it', cond: {$lte: ['$$it.event', null]}}}}},
  {$unwind: {path: '$said', preserveNullAndEmptyArrays: true}},
  {$group: {_id: {chat: '$_id', at: '$at', agent: '$agent', timing: '$timing'}, n: {$sum: 1}}},
]

//# transfers chats Rocket.Chat
[
  {$match: {kind: 'live', at: {$gte: since, $lte: until}}},
  {$group: {_id: '$team', members: {$push: '$$ROOT'}}},
  {$unwind: '$members'},
  {$lookup: {from: 'notes', localField: 'members._id', foreignField: 'chat', as: 'said'}},
  {$group: {_id: '$_id', moved: {$sum: {$cond: [{$in: ['moved', '$said.event']}, 1, 0]}}}},
]

//# active-contacts chats Rocket.Chat
[
  {$match: {kind: 'live', 'guest.months': month}},
  {$group: {_id: {via: {$ifNull: ['$via.alias', '$via.type']}}, guests: {$addToSet: '$guest.id'}, n: {$sum: 1}}},
  {$group: {_id: null, each: {$push: {via: '$_id.via', guests: {$size: '$guests'}}}, n: {$sum: '$n'}}},
]

//# messages-by-day tallies Rocket.Chat
[
  {$match: {of: 'messages', day: {$gte: sinceDay, $lte: untilDay}}},
  {$group: {_id: '$day', n: {$sum: '$n'}}},
  {$sort: {_id: -1}},
]

//# busiest-rooms tallies Rocket.Chat
[
  {$match: {of: 'messages', day: {$gte: sinceDay, $lte: untilDay}}},
  {$group: {_id: {kind: '$room.kind', title: '$room.title', members: '$room.members'}, n: {$sum: '$n'}}},
  {$sort: {n: -1, _id: 1}},
  {$limit: 5},
]

//# rooms-week-on-week tallies Rocket.Chat
[
  {$match: {of: 'messages', 'room.kind': {$in: ['open', 'private']}, day: {$gte: sinceDay, $lte: untilDay}}},
  {$group: {
    _id: '$room.title',
    room: {$first: '$room'},
    lately: {$sum: {$cond: [{$gte: ['$day', middleDay]}, '$n', 0]}},
    before: {$sum: {$cond: [{$lt: ['$day', middleDay]}, '$n', 0]}},
  }},
  {$facet: {page: [{$sort: {lately: -1, _id: 1}}, {$limit: 3}], all: [{$count: 'n'}]}},
]

//# users-by-day visits Rocket.Chat
[
  {$match: {y: 2026, role: {$ne: 'guest'}, $or: [{m: {$gt: month}}, {m: month, d: {$gte: 12}}]}},
  {$group: {_id: {y: '$y', m: '$m', d: '$d', user: '$user'}}},
  {$group: {_id: {y: '$_id.y', m: '$_id.m', d: '$_id.d'}, who: {$addToSet: '$_id.user'}, n: {$sum: 1}}},
  {$sort: {_id: -1}},
]

//# busiest-hours visits Rocket.Chat
[
  {$match: {site: site, at: {$gte: since, $lte: until}}},
  {$project: {hour: {$range: [0, 24, 6]}, visit: '$$ROOT'}},
  {$unwind: '$hour'},
  {$group: {_id: '$hour', who: {$addToSet: {$cond: [{$gte: ['$hour', {$hour: '$visit.at'}]}, '$visit.user', '$$REMOVE']}}}},
  {$project: {n: {$size: '$who'}}},
  {$sort: {_id: -1}},
]

//# systems-in-use visits Rocket.Chat
[
  {$match: {y: 2026, m: month, 'devices.system.name': {$exists: true}}},
  {$unwind: '$devices'},
  {$group: {_id: {name: '$devices.system.name', version: '$devices.system.version'}, seconds: {$sum: '$devices.seconds'}}},
  {$sort: {seconds: -1, _id: 1}},
]

//# time-by-role visits Rocket.Chat
[
  {$match: {y: 2026, m: month}},
  {$group: {_id: {user: '$user'}, role: {$first: '$role'}, n: {$sum: 1}}},
  {$group: {_id: '$role', users: {$sum: 1}, n: {$sum: '$n'}}},
]

//# signed-in-devices visits Rocket.Chat
[
  {$match: {$and: [{site: {$eq: site}}, {client: {$exists: true, $ne: ''}}, {page: {$exists: true}}]}},
  {$sort: {at: -1}},
  {$group: {_id: '$user', page: {$first: '$page'}, at: {$first: '$at'}}},
  {$facet: {page: [{$sort: {at: -1}}, {$limit: 10}], all: [{$count: 'n'}]}},
]

//# activity-graph visits Novu
[
  {$match: {at: {$gte: since}, site: site}},
  {$unwind: '$languages'},
  {$group: {
    _id: {$dateToString: {date: '$at', format: '%Y-%m-%d'}},
    n: {$sum: 1},
    pages: {$addToSet: '$page'},
    languages: {$addToSet: '$languages'},
  }},
  {$sort: {_id: -1}},
]

//# feed-count visits Novu
db.visits.countDocuments({site: site, page: {$in: ['/', '/plans']}, languages: {$in: ['fr', 'cy']}})

//# unique-views visits Ackee
[
  {$match: {site: {$in: [site]}, client: {$exists: true, $ne: null}, at: {$gte: since}}},
  {$group: {
    _id: {d: {$dayOfMonth: {date: '$at', timezone: 'Europe/Berlin'}}, m: {$month: {date: '$at', timezone: 'Europe/Berlin'}}},
    n: {$sum: 1},
  }},
]

//# visit-lengths visits Ackee
[
  {$match: {site: {$in: [site]}, at: {$gte: since}}},
  {$project: {at: '$at', stay: {$subtract: ['$seen', '$at']}}},
  {$project: {at: '$at', stay: {$cond: {if: {$lt: ['$stay', 15000]}, then: 7500, else: '$stay'}}}},
  {$match: {stay: {$lt: 1800000}}},
  {$group: {_id: {m: {$month: {date: '$at', timezone: 'Asia/Kathmandu'}}}, stay: {$avg: '$stay'}}},
]

//# top-referrers visits Ackee
[
  {$match: {site: {$in: [site]}, $or: [{campaign: {$ne: null}}, {referrer: {$ne: null}}], at: {$gte: since}}},
  {$group: {_id: {campaign: '$campaign', referrer: '$referrer'}, n: {$sum: 1}}},
  {$sort: {n: -1, '_id.campaign': 1, '_id.referrer': 1}},
  {$limit: 30},
]

//# invoice-summary orders IDURAR
[
  {$match: {void: false}},
  {$facet: {
    all: [{$group: {_id: null, amount: {$sum: '$amount'}, n: {$sum: 1}}}, {$project: {_id: 0}}],
    states: [{$group: {_id: '$state', n: {$sum: 1}}}],
    late: [{$match: {due: {$lt: middle}}}, {$group: {_id: '$state', n: {$sum: 1}}}],
  }},
]

//# unpaid-amount orders IDURAR
[
  {$match: {void: false, state: {$in: ['sent', 'part-paid']}}},
  {$group: {_id: null, owed: {$sum: {$subtract: ['$amount', '$received']}}}},
  {$project: {_id: 0, owed: '$owed'}},
]

//# payments orders IDURAR
[
  {$match: {void: false, site: site}},
  {$group: {_id: null, n: {$sum: 1}, received: {$sum: '$received'}}},
]

//# client-summary people IDURAR
[
  {$facet: {
    all: [{$match: {presence: {$ne: 'away'}}}, {$count: 'n'}],
    recent: [{$match: {joined: {$gte: since, $lte: until}}}, {$count: 'n'}],
    buying: [
      {$lookup: {from: 'orders', localField: '_id', foreignField: 'buyer', as: 'bought'}},
      {$match: {'bought.state': 'part-paid'}},
      {$group: {_id: '$_id'}},
      {$count: 'n'},
    ],
  }},
]

//# all-sales orders Amazona
[{$group: {_id: null, n: {$sum: 1}, sales: {$sum: '$amount'}}}]

//# daily-sales orders Amazona
[
  {$group: {_id: {$dateToString: {format: '%Y-%m-%d', date: '$at'}}, n: {$sum: 1}, sales: {$sum: '$amount'}}},
  {$sort: {_id: 1}},
]

//# speed-histogram orders Monkeytype
[
  {$bucket: {groupBy: '$amount', boundaries: [0, 25, 50, 100, 150], default: 'more'}},
  {$replaceRoot: {newRoot: {$arrayToObject: [[{k: {$toString: '$_id'}, v: '$count'}]]}}},
  {$group: {_id: 'amounts', bars: {$mergeObjects: '$$ROOT'}}},
]

//# customer-history orders Practical MongoDB Aggregations
[
  {$match: {at: {$gte: since, $lt: until}}},
  {$sort: {at: 1}},
  {$group: {_id: '$buyer', began: {$first: '$at'}, tax: {$sum: '$tax'}, each: {$push: {at: '$at', tax: '$tax'}}}},
  {$sort: {began: 1}},
]

//# dear-products orders Practical MongoDB Aggregations
[
  {$unwind: {path: '$lines'}},
  {$match: {'lines.price': {$gt: Decimal128('20.00')}}},
  {$group: {_id: '$lines.sku', title: {$first: '$lines.title'}, sold: {$sum: '$lines.price'}, n: {$sum: 1}}},
]

//# languages visits Practical MongoDB Aggregations
[
  {$unwind: {path: '$languages'}},
  {$group: {_id: '$languages'}},
  {$sort: {_id: 1}},
  {$set: {language: '$_id', _id: '$$REMOVE'}},
]
