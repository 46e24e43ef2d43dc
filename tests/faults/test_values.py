"""Anything that BSON can hold, in any field that is read."""

import uuid

import bson
import pytest
from bson import Binary, Code, DBRef, Decimal128, MinKey, Regex
from bson.datetime_ms import DatetimeMS
from bson.raw_bson import RawBSONDocument
from pymongo import MongoClient
from pymongo.errors import WriteError

from tests.support import generate, tools
from tests.support.world import SCREENING, World, eventually, vote
from truetally.core import Catalogue, Count, Family, Settings, Tenant
from truetally.core.errors import StatisticsUnavailable, TruetallyError
from truetally.core.footprint import CODEC
from truetally.hook import Hook
from truetally.projector import Admin, Projector
from truetally.reader import SYSTEM, Reader
from truetally.store.rows import rows_of

# PyMongo writes none of these, so their bytes replace a stand-in of the same length.
SPLICES = {
    b"<bad>": b"p\xff\xfe\xc3(",
    b"\x02v\0\x06\0\0\0<sym>": b"\x0ev\0\x06\0\0\0symbl",
    b"\x0aundefined\0": b"\x06undefined\0",
}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


ODD = [
    *generate.JUNK,
    *("", "$x", "a.b", "\0", "%2E", "😀" * 2000, "<bad>", {"<bad>": 1}, Regex("<bad>"), None, True),
    *({"v": "<sym>"}, {"undefined": None}, {}, [], ["p1"], nested(170), {"a.b": {"$c": 1}}),
    *(DatetimeMS(2**63 - 1), DatetimeMS(-(2**63)), -0.0, 1e308, -(2**63), MinKey()),
    *map(Decimal128, ["NaN", "-Inf", "1E+6000", "10E+5999", "1E-6000", "0.1", "0.10", "-0"]),
    *(Binary(b"short", 4), Binary(b"short", 3), Binary(b"old", 2), Binary(b"", 9), b"\xff"),
    *(Code("f", {"a": 1}), DBRef("a", {"b": 1}, "c", extra=1), {"$ref": 1, "$id": 2}, Regex("(")),
]
PLACES = {
    "tenant": lambda it: {"project_id": it},
    "partition": lambda it: {"search_id": it},
    "id": lambda it: {"_id": it},
    "footprint": lambda it: {"screenings": it},
    "key": lambda it: {"screenings": [vote(it, "include")]},
    "leaf": lambda it: {"answers": [{"stage_id": "s1", "question_id": "q1", "version": it}]},
}


def spliced(document):
    encoded = bson.encode(document)
    for stand_in, real in SPLICES.items():
        encoded = encoded.replace(stand_in, real)
    return RawBSONDocument(encoded, CODEC.with_options(document_class=RawBSONDocument))


def assert_stored_equals_live(world):
    selections = [SCREENING, "search-population@project", "question-answers@project-question:q1"]
    for selection in selections:
        read = [
            world.reader.query("p1", [selection], caller=SYSTEM, live=live)
            for live in (False, True)
        ]
        assert read[0][selection] == read[1][selection]
        assert read[0].fallback_reason in (None, "Incompatible")
    return read[0]


@pytest.mark.parametrize("place", PLACES)
def test_no_value_stops_the_stream_or_touches_another_project(world, place):
    world.add_project("p1", studies=1)
    world.add_project("p2", studies=1)
    eras, written = tools.eras(world), 0
    for number, value in enumerate(ODD):
        study = {"_id": number + 100, "project_id": "p1", "search_id": "x1", **PLACES[place](value)}
        try:
            world.studies.insert_one(spliced(study))
            written += 1
        except WriteError:  # the server takes no array or regex as an id, nor 0 beside -0.0
            assert place == "id"
    assert written > 35
    world.studies.update_many({"project_id": {"$ne": "p2"}}, {"$set": {"sessions": []}})
    assert_stored_equals_live(world)
    total = world.reader.query("p1", ["search-population@project"], caller=SYSTEM)
    assert total.blocks[0].values["studies"] == (1 if place == "tenant" else 1 + written)
    world.stored("p2")
    with world.projector():
        reports = world.admin.audit("p1")["families"]
        assert {it["result"] for it in reports.values()} == {"InParity"}
        world.studies.delete_many({"_id": {"$nin": ["p1-0", "p2-0"]}})
        tools.assert_in_parity(world)
    assert tools.eras(world) == eras


def test_text_that_is_not_utf8_names_no_project_and_neither_does_its_spelling(world):
    world.admin.enable_all()
    lookalike = SPLICES[b"<bad>"].decode(errors="backslashreplace")
    world.add_project(lookalike, enable=False)
    world.studies.insert_one(spliced({"_id": 1, "project_id": "<bad>"}))
    with world.projector():
        world.await_fold()
    assert world.store.rows.count_documents({}) == 0
    with pytest.raises(StatisticsUnavailable):
        world.reader.query(lookalike, caller=SYSTEM)


def test_any_value_in_the_settings_gives_an_answer_or_a_typed_error(world):
    project = world.add_project("p1", studies=2)
    world.add_project("p2", studies=1)
    fields = ["name", "members", "searches", "stages", "questions", "screening", "visibility"]
    outcomes = set()
    with world.projector() as projector:
        for number, value in enumerate(ODD):
            field = fields[number % len(fields)]
            for spoilt in (value, [{"id": value}], {"min_votes": value, "screening": value}):
                world.projects.replace_one({"_id": "p1"}, spliced({**project, field: spoilt}))
                try:
                    outcomes.add(world.reader.query("p1", caller="u1").read_source)
                except TruetallyError as error:
                    outcomes.add(type(error).__name__)
        world.raw_vote("p2-0")
        tools.assert_in_parity(world, "p2")
        world.projects.replace_one({"_id": "p1"}, project)
        tools.assert_in_parity(world, "p1")
        assert projector.health.problem is None
    assert {"Materialized", "InvalidSettings"} <= outcomes


def test_a_ten_megabyte_field_that_changes_with_a_counted_one_is_no_obstacle(world):
    world.add_project(studies=1)
    before = tools.states(world), tools.eras(world)
    for letter, member in (("a", "m1"), ("b", "m2")):
        change = {
            "$set": {"text": letter * 10**7},
            "$push": {"screenings": vote(member, "include")},
        }
        world.studies.update_one({}, change)
    with world.projector():
        world.await_fold()
    assert world.await_stored(selections=[SCREENING])[SCREENING]["included"] == 1
    assert (tools.states(world), tools.eras(world)) == before


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
def test_a_value_of_almost_sixteen_megabytes_leaves_every_project_served(world, place):
    world.add_project("p1", studies=1)
    world.add_project("p2", studies=1)
    # An id is stored twice in the oplog, and the server refuses a longer one.
    value = '"é' * ((7_000_000 if place == "id" else 16_700_000) // 3)
    with world.projector() as projector:
        world.studies.insert_one({"project_id": "p1", "search_id": "x1", **PLACES[place](value)})
        world.studies.update_many({}, {"$set": {"sessions": []}})
        world.await_fold()
        world.check("p1", [SCREENING])
        world.await_stored("p2")
        world.await_stored("p1", selections=["search-population@project"])
        world.studies.delete_many({"_id": {"$nin": ["p1-0", "p2-0"]}})
        world.await_stored("p1")
        tools.assert_in_parity(world)
        eventually(lambda: projector.health.is_ready)


def test_one_uuid_in_three_representations_is_three_studies(world):
    world.add_project()
    key = uuid.UUID(int=0x0123456789ABCDEF_0011223344556677)
    for number, representation in enumerate(["standard", "pythonLegacy", "javaLegacy"]):
        with MongoClient(world.uri, uuidRepresentation=representation) as client:
            hook = Hook(client.get_default_database(), *world.parts[1:])
            assert hook.insert({"_id": key, "project_id": "p1"}).document_id == key
            hook.update(key, {"$set": {"screenings": [vote("m1", "include")][:number]}})
            if representation == "javaLegacy":
                hook.delete(key)
    counts = world.stored()[SCREENING]
    assert (counts["total"], counts["started"]) == (2, 1)
    tools.assert_in_parity(world)


def test_a_case_insensitive_collation_merges_no_projects_searches_or_members(database, uri):
    for name in ("studies", "projects"):
        database.create_collection(name, collation={"locale": "en", "strength": 1})
    world = World(database, uri)
    with world.exits:
        world.add_project(studies=1, enable=False)
        for project, search, member in [("P1", "x1", "m1"), ("p1", "X1", "M1"), ("p1", "x1", "m1")]:
            study = {"project_id": project, "search_id": search}
            world.studies.insert_one({**study, "screenings": [vote(member, "include")]})
        assert world.check()[SCREENING]["total"] == 3
        world.admin.enable("p1")
        world.studies.update_one({"_id": "p1-0"}, {"$set": {"project_id": "P1"}})
        assert world.stored()[SCREENING]["total"] == 2
        with pytest.raises(TruetallyError):
            world.reader.query("P1", caller=SYSTEM)
        tools.assert_in_parity(world)


@pytest.mark.parametrize(
    "buckets",
    [{"[0,0]": 7}, {"[0,0]": "three"}, {"[oops]": 1}, None],
    ids=["wrong", "no number", "no key", "no buckets"],
)
def test_a_count_corrupted_by_hand_is_listed_and_repaired(world, buckets):
    world.add_project(studies=3)
    row = rows_of("p1", "project-screening")
    assert world.store.rows.update_many(row, {"$set": {"buckets": buckets}}).modified_count
    report = world.admin.audit("p1")["families"]["project-screening"]
    assert report["result"] == "Mismatch"
    assert 3 in [it["live"] for it in report["mismatches"]]
    tools.assert_in_parity(world)


def test_a_damaged_control_document_holds_up_no_other_project(world):
    for name in ("p1", "p2"):
        world.add_project(name, studies=1)
    eras = tools.eras(world)
    world.store.tenants.update_one({"_id": "p1"}, {"$set": {"families": {"project-screening": 5}}})
    world.raw_vote("p1-0")
    world.raw_vote("p2-0")
    with world.projector():
        world.await_fold()
        tools.assert_in_parity(world, "p2")
        world.await_stored("p1")
    assert tools.eras(world) == eras


def test_settings_code_that_raises_for_one_tenant_holds_up_no_other(database):
    family = Family(
        "count", classify=lambda it: [Count(())], views={"all": lambda it: {"n": it.row()[()]}}
    )
    catalogue = Catalogue(
        "shops",
        collection="orders",
        tenant=Tenant("shop"),
        families=[family],
        settings=Settings("shops", dict, deleted=lambda it: 1 / it["size"] > 1),
    )
    admin = Admin(database, catalogue)
    admin.init()
    for name in "ab":
        database.shops.insert_one({"_id": name, "size": 1})
        admin.enable(name)
    database.shops.update_one({"_id": "a"}, {"$set": {"size": 0}})
    database.orders.drop()
    database.orders.insert_many([{"shop": "a"}, {"shop": "b"}])
    with Projector(database, catalogue).running(), Reader(database, catalogue) as reader:
        eventually(lambda: reader.query("b", caller=SYSTEM).read_source == "Materialized")
        assert reader.query("b", caller=SYSTEM)["count@all"] == {"n": 1}


@pytest.mark.parametrize("path", ["<bad>", "screenings.0.<bad>", "a\nb", "x" * 100_000], ids=len)
def test_no_name_of_an_updated_field_stops_the_stream(world, path):
    world.add_project(studies=1)
    world.raw_vote("p1-0")
    eras = tools.eras(world)
    world.studies.update_one({}, {"$set": {"padding": "x" * 200_000}})
    for change in ({path: 1}, {path: 2, "search_id": "x2"}):
        world.studies.update_one({}, {"$set": spliced(change)})
        assert world.reader.query("p1", caller=SYSTEM).read_source == "Materialized"
    with world.projector():
        world.await_fold()
    assert tools.eras(world) == eras
