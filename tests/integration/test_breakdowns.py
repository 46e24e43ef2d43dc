"""A recount by parts gives exactly the rows that the classifiers give, or is not used."""

import random
from collections import Counter
from uuid import UUID

import bson
import pytest
from bson import Binary
from bson.raw_bson import RawBSONDocument

from tests.support import generate
from truetally.core import Breakdown, Catalogue, Count, Family, Tenant
from truetally.core.classifier import Classifier, image_of
from truetally.core.deltas import Change, Deltas
from truetally.core.footprint import CODEC
from truetally.mongo.driver import run_sync
from truetally.projector import Admin
from truetally.projector.comparison import count
from truetally.review import CATALOGUE
from truetally.review.platform import each, platform_catalogue
from truetally.source.tally import Tally


@pytest.fixture
def is_by_parts(database, monkeypatch):
    """Checks a recount of these documents alone, and says whether parts were enough for it."""
    whole_scans, add_groups = [], Tally.add_groups

    def noted(tally, batch):
        whole_scans.append(tally)
        add_groups(tally, batch)

    monkeypatch.setattr(Tally, "add_groups", noted)

    def check(documents, catalogue=CATALOGUE, families=None, tenant="p1"):
        store, families = Admin(database, catalogue).store, families or catalogue.definitions
        store.source.delete_many({})
        store.source.insert_many(documents)
        whole_scans.clear()
        counted = count(store, tenant, families, run_sync(store.now()))
        stored = store.source.with_options(codec_options=CODEC).find()
        changes = (Change(0, None, image_of(catalogue, it)) for it in stored)
        assert counted == Deltas(Classifier(catalogue, families)).record(changes).stored()
        return not whole_scans

    return check


def studies(seed, number, **options):
    rng = random.Random(seed)
    project = generate.random_project(rng, "p1", members=rng.choice([3, 12]))
    return [generate.random_study(rng, project, **options) for _ in range(number)]


def study(**arrays):
    return {"project_id": "p1", "search_id": "x1", **arrays}


@pytest.mark.parametrize("seed", range(5))
def test_untidy_studies_are_counted_by_parts(is_by_parts, seed):
    assert is_by_parts([*studies(seed, 300), {"project_id": ["p1"]}, {"project_id": "p1"}])


@pytest.mark.parametrize("family", CATALOGUE.definitions)
def test_a_family_is_counted_by_parts_alone(is_by_parts, family):
    assert is_by_parts(studies(0, 60), families=[family])


def test_a_malformed_study_is_never_counted_by_parts(is_by_parts):
    for malformed in studies(1, 150, malformed=True):
        assert not is_by_parts([malformed]), malformed


SEAT = {"member_id": "m1", "stage_id": "s1"}
ENTRIES = {
    "screenings": {"member_id": "m1", "decision": "include"},
    "sessions": {**SEAT, "completed": True, "reconciliation": False},
    "reservations": SEAT,
    "answers": {"stage_id": "s1", "question_id": "q1", "version": 1, "suppressed": False},
}


@pytest.mark.parametrize("array", ENTRIES)
def test_any_value_in_any_place_counts_as_the_classifiers_say(is_by_parts, array):
    sound, entry = {name: [it] for name, it in ENTRIES.items()}, ENTRIES[array]
    odd = [*generate.JUNK, None, True, 1, 1.0, "", "$member_id", [entry]]
    arrays = [[{name: it for name, it in entry.items() if name != left}] for left in entry]
    arrays += [[entry, {**entry, name: value}] for name in entry for value in odd]
    arrays += [*odd, *([value] for value in odd)]
    # One family alone leaves the check of its votes to another's breakdown.
    for families in (None, ["stage-annotation"]):
        ways = Counter(
            is_by_parts([study(**{**sound, array: it})], families=families) for it in arrays
        )
        assert ways[True] and (ways[False] or array == "answers")


def test_long_arrays_are_classified_whole_beside_the_parts(is_by_parts):
    arrays = {
        name: [{**entry, "member_id": f"m{n}", "question_id": f"q{n}"} for n in range(500)]
        for name, entry in ENTRIES.items()
    }
    assert is_by_parts([study(**arrays), *studies(2, 20)])


def test_ids_that_only_python_takes_for_one_member_are_not_counted_twice(is_by_parts):
    votes = [{"member_id": it, "decision": "include"} for it in ("?", "\\xff")]
    encoded = bson.encode(study(_id=1, screenings=votes)).replace(b"\2\0\0\0?", b"\2\0\0\0\xff")
    assert not is_by_parts([RawBSONDocument(encoded)])


def test_a_platforms_ids_are_spelled_in_parts_too(is_by_parts):
    platform = platform_catalogue(
        "platform", studies="s", projects="p", project_id=Tenant("project_id", UUID)
    )
    project, search, member = (UUID(int=n) for n in range(3))

    def voted_by(*members):
        votes = [{"member_id": it, "decision": "include"} for it in members]
        ids = {"project_id": Binary.from_uuid(project), "search_id": Binary.from_uuid(search)}
        return is_by_parts([{**ids, "screenings": votes}], platform, tenant=str(project))

    assert voted_by(Binary.from_uuid(member), "ann")
    assert not voted_by(Binary.from_uuid(member), str(member))


@pytest.mark.parametrize(
    "mapped",
    [
        each("$Seats", member_id="$$this.who", stage_id="s1"),
        {"$concatArrays": [[SEAT], {"$ifNull": ["$Others", []]}]},
    ],
    ids=["entry by entry", "otherwise"],
)
def test_a_mapped_array_counts_the_same_by_parts(database, mapped):
    stages = [{"$set": {"sessions": mapped, "reservations": each("$Held", **SEAT)}}]
    options = {"studies": "s", "projects": "p", "project_id": Tenant("project_id")}
    by_parts, whole = (platform_catalogue("it", study_stages=stages, **options) for _ in range(2))
    whole.breakdowns = ()
    database.s.insert_many([study(), study(Seats=[]), study(Seats=[{"who": "m"}]), study(Held=[1])])
    stores = [Admin(database, it).store for it in (by_parts, whole)]
    first, second = (count(it, "p1", CATALOGUE.definitions, run_sync(it.now())) for it in stores)
    assert first == second and any(row.family == "stage-annotation" for row in first)


@pytest.mark.parametrize(("amounts", "expected"), [([1, 2], True), ([-1, -2], False)])
def test_negative_amounts_are_counted_by_document(is_by_parts, amounts, expected):
    family = Family(
        "sums",
        footprint=["amounts"],
        classify=lambda document: [Count((), it) for it in document["amounts"]],
        views={"all": dict},
    )
    breakdown = Breakdown(
        [family],
        when={"$isArray": "$amounts"},
        parts={"$map": {"input": "$amounts", "in": ["$$this"]}},
        count=lambda partition, part: [(family, [Count((), *part)])],
    )
    catalogue = Catalogue("sums", collection="sums", families=[family], breakdowns=[breakdown])
    assert is_by_parts([{"amounts": amounts}], catalogue, tenant="all") == expected
