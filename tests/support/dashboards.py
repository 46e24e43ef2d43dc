"""The queries of dashboards.js, with data for them and writes that change every answer."""

import re
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from bson import Decimal128

from truetally.rollup.text import parse_pipeline

START = datetime(2026, 2, 1)
# They span Europe's change of clocks.
DAYS = 70

_PARAMETERS = [
    ("02-03T00:00Z", "03-01T00:00Z", "02-15T00:00Z", 2, "sales", "shop"),
    ("02-17T09:41:07.250Z", "03-30T17:03:59.999Z", "03-20T11:11Z", 3, "help", "blog"),
    ("01-01T00:00Z", "12-31T23:59:59.999Z", "04-02T00:00Z", 4, "gone", "docs"),
]


class Query(NamedTuple):
    name: str
    collection: str
    project: str
    pipelines: list  # the example, then the same query with other parameters


def queries():
    text = Path(__file__).with_suffix(".js").read_text()
    found = re.findall(r"^//# (\S+) (\S+) ([^\n]+)\n(.*?)(?=^//#|\Z)", text, re.M | re.S)
    return [
        Query(*heading, [parse_pipeline(_declared(*it) + body).pipeline for it in _PARAMETERS])
        for *heading, body in found
    ]


def _declared(since, until, middle, month, team, site):
    values = {"month": month, "team": repr(team), "site": repr(site)}
    for name, time in (("since", since), ("until", until), ("middle", middle)):
        values[name] = f"ISODate('2026-{time}')"
        values[f"{name}Day"] = f"2026{time[:2]}{time[3:5]}"
    return "".join(f"const {name} = {value};\n" for name, value in values.items())


def fill(database, rng):
    database.teams.insert_many({"_id": it, "title": it.title()} for it in ("sales", "help"))
    database.people.insert_many({"_id": n, **_person(rng)} for n in range(30))
    for name, make in _MAKERS.items():
        database[name].insert_many({"_id": n, **make(rng)} for n in range(900))
    for name in ("chats", "visits", "orders"):
        database[name].create_index("at")
    database.notes.create_index("chat")
    database.chats.create_index("team")
    database.chats.create_index("agent.id")
    database.orders.create_index("buyer")


def change(database, rng):
    """Inserts, replaces, updates and deletes, on both sides of every join."""
    for name, make in _MAKERS.items():
        collection = database[name]
        collection.insert_many(make(rng) for _ in range(15))
        collection.delete_many({"_id": {"$in": rng.sample(range(900), 25)}})
        for key in rng.sample(range(900), 5):
            collection.replace_one({"_id": key}, make(rng))
    some = {"_id": {"$in": rng.sample(range(900), 20)}}
    database.chats.update_many(some, {"$set": {"team": "help"}, "$unset": {"open": 1}})
    database.tallies.update_many(some, {"$inc": {"n": 7}})
    database.visits.update_many(some, {"$set": {"languages": f"l{rng.randrange(999)}"}})
    database.orders.update_many(some, {"$mul": {"amount": 1.1}, "$set": {"state": "paid"}})
    database.teams.update_one({"_id": "help"}, {"$set": {"title": f"Help {rng.randrange(999)}"}})
    database.teams.replace_one({"_id": "gone"}, {"title": f"Back {rng.randrange(999)}"}, True)
    for key in rng.sample(range(30), 8):
        database.people.replace_one({"_id": key}, _person(rng))


def _instant(rng):
    return START + timedelta(milliseconds=rng.randrange(DAYS * 86_400_000))


def _mostly(rng, **fields):
    """Each field is missing from one document in five."""
    return {name: value for name, value in fields.items() if rng.random() < 0.8}


def _person(rng):
    presence = rng.choice(["here", "busy", "away"])
    return {"name": f"P{rng.randrange(10**6)}", "presence": presence, "joined": _instant(rng)}


def _chat(rng):
    at, agent, seconds = _instant(rng), rng.randrange(8), rng.randrange(30, 200_000)
    reply = {"first": rng.uniform(1, 90), "mean": rng.uniform(1, 300)}
    timing = _mostly(rng, idle=rng.randrange(400), reply=reply)
    closed = {"ended": at + timedelta(seconds=seconds), "timing": {**timing, "length": seconds}}
    return {
        "kind": rng.choice(["live", "live", "live", "direct"]),
        "at": at,
        "guest": {"id": rng.randrange(200), "months": sorted({at.month, rng.randint(2, 4)})},
        "via": {"type": rng.choice(["widget", "mail"]), **_mostly(rng, alias="app")},
        **rng.choice([closed, {"open": True, "timing": timing}]),
        **_mostly(
            rng,
            team=rng.choice(["sales", "help", "gone", None]),
            agent={"id": agent, "login": f"agent{agent}"},
            paused=rng.random() < 0.3,
            unanswered=rng.random() < 0.3,
        ),
    }


def _note(rng):
    return {"chat": rng.randrange(900), **rng.choice([{}, {}, {"event": "moved"}])}


def _tally(rng):
    number = rng.randrange(9)
    kind = ["open", "private", "direct"][number % 3]
    return {
        "of": rng.choice(["messages", "messages", "users"]),
        "day": int(f"{_instant(rng):%Y%m%d}"),
        "room": {"kind": kind, "title": f"room{number}", "members": ["a", "b"][: number % 3]},
        "n": rng.randrange(50),
    }


def _visit(rng):
    at, user = _instant(rng), rng.randrange(60)
    system = {"name": rng.choice(["Linux", "iOS"]), "version": rng.choice(["1", "2"])}
    devices = [{**_mostly(rng, system=system), "seconds": rng.randrange(900)} for _ in range(2)]
    return {
        "at": at,
        "y": at.year,
        "m": at.month,
        "d": at.day,
        "seen": at + timedelta(seconds=rng.randrange(2500)),
        "site": rng.choice(["shop", "blog", "docs"]),
        "user": user,
        "role": ["guest", "member", "admin"][user % 3],
        **_mostly(
            rng,
            client=rng.choice([None, "", *(f"c{rng.randrange(10**6)}" for _ in range(6))]),
            page=rng.choice(["/", "/plans", "/about"]),
            languages=rng.choice(["en", [], ["en", "fr"], ["cy", "en"]]),
            devices=devices[: rng.randrange(3)],
        ),
        "campaign": rng.choice([None, None, "spring"]),
        "referrer": rng.choice([None, "search", "forum"]),
    }


def _order(rng):
    def money():
        return Decimal128(f"{rng.randrange(100, 6000) / 100:.2f}")

    at, amount = _instant(rng), rng.randrange(100, 20_000) / 100
    skus = rng.sample(range(12), rng.randrange(4))
    return {
        "at": at,
        "due": at + timedelta(days=14),
        "site": rng.choice(["shop", "blog", "docs"]),
        "buyer": rng.randrange(30),
        "void": rng.random() < 0.1,
        "state": rng.choice(["sent", "paid", "paid", "part-paid"]),
        "amount": amount,
        "received": rng.choice([0, amount / 4, int(amount)]),
        "tax": money(),
        "lines": [{"sku": it, "title": f"Thing {it}", "price": money()} for it in skus],
    }


_MAKERS = {"chats": _chat, "notes": _note, "tallies": _tally, "visits": _visit, "orders": _order}
