"""Seeded messy orders and customers, and random writes to them."""

from datetime import datetime, timedelta

from bson import Binary, DatetimeMS, Decimal128, Int64, ObjectId, Regex, Timestamp

# Includes the changes of clocks in New York and in London.
START, DAYS = datetime(2024, 2, 20), 50
MISSING = object()
CUSTOMERS = 12

EXTREME_NUMBERS = [
    *(
        1e300,
        -1e300,
        1e-300,
        5e-324,
        float("nan"),
        float("inf"),
        float("-inf"),
        2**31 - 1,
        -(2**31),
    ),
    *(Int64(2**63 - 1), Int64(-(2**63) + 1), Int64(2**53 + 1), Decimal128("1E+400")),
    *(Decimal128("0.1234567890123456789012345678901234"), Decimal128("NaN")),
]
# No MinKey: after a $lookup, MongoDB 8.0 itself can return it wrapped in an object.
ODD_VALUES = [
    *(None, MISSING, MISSING, True, False, "", "$amount", [], [None], [1, 2], [[1], 2], {}),
    *({"x": 1}, {"x": None}, [{"x": 1}, {"y": 2}, 3], ObjectId(b"123456789012"), Binary(b"b", 5)),
    *(Timestamp(5, 1), Regex("^a"), START),
]


class Mess:
    """With `has_twins`, equal values of different types, such as 1 and 1.0, occur together."""

    def __init__(self, random, has_twins, odd_share):
        self.random, self.has_twins, self.odd_share = random, has_twins, odd_share

    def usually(self, value, odd=ODD_VALUES):
        return self.random.choice(odd) if self.random.random() < self.odd_share else value

    def small(self, limit=4):
        number = self.random.randrange(limit)
        if not self.has_twins:
            return number
        twins = [number, number, Int64(number), float(number), Decimal128(f"{number}.0")]
        return self.random.choice([*twins, -0.0] if number == 0 else twins)

    def amount(self):
        pick = self.random
        cents = pick.randrange(1, 20_000) * 100 + pick.randrange(1, 100)
        kind = pick.random()
        if kind < self.odd_share / 2:
            return pick.choice(EXTREME_NUMBERS)
        if kind < self.odd_share:
            return pick.choice([Int64(10**10 + cents), Decimal128(f"{cents}5E-3"), 2**30 + cents])
        return self.usually(cents / 100)

    def instant(self):
        """Often just at, before or after the start of a bucket."""
        pick = self.random
        time = START + timedelta(days=pick.randrange(DAYS))
        if pick.random() < 0.1:
            time = datetime(2024, pick.choice([3, 4]), 1)
        elif pick.random() < 0.8:
            time += timedelta(hours=pick.choice([0, 1, 7, 23]))
            time += timedelta(minutes=pick.choice([0, 0, 10, 30, 59]))
        return time + timedelta(milliseconds=pick.choice([0, 0, 0, -1, 1]))

    def date(self):
        far = [DatetimeMS(-(2**50)), datetime(9500, 1, 1), datetime(1969, 12, 31, 23, 59)]
        odd = [None, MISSING, "2024-03-01", 20240301, [self.instant(), self.instant()], [], *far]
        return self.usually(self.instant(), odd)

    def word(self, words):
        word = self.random.choice(words)
        return word.upper() if self.has_twins and self.random.random() < 0.2 else word

    def customer_key(self):
        keys = [self.small(CUSTOMERS), self.small(CUSTOMERS)]
        return self.usually(keys[0], [None, MISSING, keys, [], [keys], "a", [None]])

    def item(self):
        item = {"sku": self.word("pqr"), "qty": self.small(), "seller": self.customer_key()}
        return self.usually(present(item), [None, 7, {}, [{"sku": "p", "seller": 1}]])

    def order_fields(self):
        pick, usually = self.random, self.usually
        return {
            "at": self.date,
            "closed": self.date,
            "state": lambda: usually(self.word(["paid", "paid", "new", "void"])),
            "shop": lambda: usually(self.small()),
            "tags": lambda: usually([self.word("abc") for _ in range(pick.randrange(3))]),
            "meta": lambda: usually(present({"x": usually(self.small(2)), "seen": self.date()})),
            "amount": self.amount,
            "qty": lambda: usually(self.small(9)),
            "user": lambda: usually(f"u{pick.randrange(40)}"),
            "customer": self.customer_key,
            "items": lambda: usually([self.item() for _ in range(pick.randrange(4))]),
            "note": pick.random,
        }

    def customer_fields(self):
        return {
            "code": self.customer_key,
            "region": lambda: self.usually(self.word(["north", "south", "east"])),
            "rate": lambda: self.usually(self.small()),
            "parent": self.customer_key,
        }

    def fields(self, collection):
        return self.order_fields() if collection == "orders" else self.customer_fields()

    def new_id(self, collection, number):
        if collection == "customers":
            return number
        kinds = [number, f"o{number}", ObjectId(number.to_bytes(12)), {"n": number}, number + 0.5]
        return kinds[number % len(kinds)]

    def document(self, collection, number):
        fields = {name: make() for name, make in self.fields(collection).items()}
        return {"_id": self.new_id(collection, number), **present(fields)}

    def write(self, database, orders, session=None):
        """One insert, replacement, update or delete, of one document or of many."""
        pick = self.random
        name = "customers" if pick.random() < 0.15 else "orders"
        collection, number = (
            database[name],
            pick.randrange(CUSTOMERS if name == "customers" else orders),
        )
        one, kind = {"_id": self.new_id(name, number)}, pick.random()
        field, make = pick.choice(list(self.fields(name).items()))
        value = make()
        update = {"$unset": {field: 1}} if value is MISSING else {"$set": {field: value}}
        many = {"user": f"u{pick.randrange(40)}"}
        if kind < 0.4:
            collection.replace_one(one, self.document(name, number), upsert=True, session=session)
        elif kind < 0.75:
            collection.update_one(one, update, session=session)
        elif kind < 0.82:
            one["items.0"] = {"$type": "object"}
            inner = pick.choice([{"$set": {"items.0.qty": self.small()}}, {"$pop": {"items": -1}}])
            collection.update_one({**one, "items": {"$type": "array"}}, inner, session=session)
        elif kind < 0.87:
            collection.update_many(many, update, session=session)
        elif kind < 0.88:
            collection.delete_many(many, session=session)
        else:
            collection.delete_one(one, session=session)


def present(fields):
    return {name: value for name, value in fields.items() if value is not MISSING}
