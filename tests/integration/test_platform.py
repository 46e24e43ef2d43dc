"""The review catalogue over a platform's own documents, which only the platform writes."""

import random
from contextlib import ExitStack
from datetime import datetime

import pytest
from bson import ObjectId

from examples.syrf import PROJECT, STUDY, SYRF
from tests.support import generate, oracle, syrf, tools
from tests.support.syrf import guid, stored_id
from tests.support.world import SCREENING, eventually
from truetally.cli.testing import check_catalogue
from truetally.core import Tenant, errors
from truetally.hook import Hook
from truetally.hook.operations import Operations
from truetally.projector import Admin, Projector
from truetally.reader import SYSTEM, Reader
from truetally.review.platform import platform_catalogue
from truetally.store.config import Config

P1, P2 = guid("p1"), guid("p2")


class Platform:
    """Keeps each document in our shape for the oracle, and stores it in its own."""

    def __init__(self, database, exits, catalogue):
        self.database, self.rng = database, random.Random(4)
        self.parts = database, catalogue, Config(lease_seconds=4, catch_up_seconds=20)
        self.admin, self.reader = Admin(*self.parts), exits.enter_context(Reader(*self.parts))
        self.plans, self.projects, self.studies = {}, {}, {}
        self.admin.init()

    def add_project(self, name, studies):
        plan = syrf.without_what_the_platform_lacks(generate.random_project(self.rng, name))
        self.save_project(plan)
        for _ in range(studies):
            self.save_study(self.new_study(name))
        self.admin.enable(guid(name))

    def new_study(self, name, **options):
        study = generate.random_study(self.rng, self.plans[name], **options)
        return syrf.with_guids(study)

    def save_project(self, plan):
        self.plans[plan["_id"]] = plan
        project = self.projects[guid(plan["_id"])] = syrf.with_guids(plan)
        stored = syrf.stored_project(project)
        self.database.pmProject.replace_one({"_id": stored["_id"]}, stored, upsert=True)

    def save_study(self, study):
        self.studies[study["_id"]], stored = study, syrf.stored_study(study)
        self.database.pmStudy.replace_one({"_id": stored["_id"]}, stored, upsert=True)

    def write_something(self):
        rng, key = self.rng, self.rng.choice(list(self.studies))
        other, selector = self.new_study(rng.choice(list(self.plans))), {"_id": stored_id(key)}
        field = rng.choice([*generate.ARRAYS, "search_id", "project_id", "insert", "delete"])
        if field == "insert":
            self.save_study(other)
        elif field == "delete":
            del self.studies[key]
            self.database.pmStudy.delete_one(selector)
        else:
            value = self.studies[key][field] = other.get(field)
            path = syrf.STUDY_PATHS.get(field) or syrf.pascal(field)
            update = {"$set": {path: syrf.stored_value(value, field)}}
            self.database.pmStudy.update_one(selector, update)

    def check(self, name, **options):
        project, studies = self.projects[name], list(self.studies.values())
        selections = oracle.all_selections(project, studies)[:100]
        bundle = self.reader.query(name, selections, caller=SYSTEM, **options)
        for selection, block in zip(selections, bundle, strict=True):
            assert block.values == oracle.expected(project, studies, selection), selection
        return bundle


@pytest.fixture
def start(database):
    with ExitStack() as exits:

        def start(catalogue=SYRF):
            platform = Platform(database, exits, catalogue)
            platform.add_project("p1", 30)
            platform.add_project("p2", 5)
            return platform

        yield start


def with_stages(*stages, project_stages=({"$project": PROJECT},)):
    return platform_catalogue(
        "syrf",
        studies="pmStudy",
        projects="pmProject",
        project_id=SYRF.tenant,
        study_stages=stages,
        project_stages=project_stages,
    )


def test_all_ten_families_equal_the_oracle_under_raw_writes(start):
    platform = start()
    assert {block.metric for block in platform.check(P1, live=True)} == set(SYRF.families)
    with ExitStack() as running:
        for step in range(24):
            if step == 12:
                running.enter_context(Projector(*platform.parts).running())
            for _ in range(4):
                platform.write_something()
            if step % 6 == 5:
                plan = platform.plans["p1"]
                plan["searches"][1]["state"] = ("deleted", "visible")[step // 6 % 2]
                plan["screening"] = generate.random_thresholds(platform.rng)
                platform.save_project(plan)
            assert {platform.check(it).read_source for it in (P1, P2)} == {"Materialized"}
        assert {it["result"] for it in platform.admin.audit(P1)["families"].values()} == {
            "InParity"
        }


def test_permissions_history_and_notifications_work_and_nothing_is_written(start, database):
    platform, owner = start(), guid("u1")
    before = [list(it.find()) for it in (database.pmStudy, database.pmProject)]
    total = platform.reader.query(P1, SCREENING, caller=owner)[SCREENING]["total"]
    with pytest.raises(errors.StatisticsUnavailable):
        platform.reader.query(P1, SCREENING, caller=guid("stranger"))
    assert platform.reader.describe(P1, caller=owner)["labels"][""] == "Project p1"
    with Projector(*platform.parts).running():
        platform.admin.run_job("checkpoint", P1)
        assert platform.admin.status()["projects"]
        assert [list(it.find()) for it in (database.pmStudy, database.pmProject)] == before
        with platform.reader.notifications(P1, caller=owner, timeout=30) as notifications:
            platform.save_study({"_id": guid("new"), "project_id": P1, "search_id": guid("x1")})
            assert next(iter(notifications))
        platform.admin.run_job("checkpoint", P1)
    page = platform.reader.history(P1, SCREENING, caller=owner)
    assert [it[SCREENING]["total"] for it in page.items][:2] == [total + 1, total]


def test_a_decision_that_the_mapping_does_not_know_is_unclassified(start, database):
    platform = start()
    votes = [{"MemberId": stored_id(guid("m1")), "Decision": 2}]
    study = {"ProjectId": stored_id(P1), "ScreeningInfo": {"Screenings": votes}}
    database.pmStudy.insert_one({"_id": stored_id(guid("odd")), **study})
    found = platform.reader.query(P1, SCREENING, caller=SYSTEM)[SCREENING]["unclassified"]
    assert found == {"count": 1, "examples": [{"id": guid("odd"), "field": "screenings.decision"}]}


def test_whatever_would_write_the_platforms_documents_refuses_and_a_rewrite_works(start):
    platform = start()
    operations = Operations(*platform.parts)
    for attempt in (
        lambda: Hook(*platform.parts).insert({}),
        lambda: operations.bulk_delete(P1, {}),
        lambda: operations.bulk_update(P1, {}, {"$set": {"Title": ""}}),
        lambda: operations.import_documents(P1, "x9", [{}]),
    ):
        with pytest.raises(errors.InvalidCommand, match="only reads pmStudy"):
            attempt()
    with pytest.raises(errors.InvalidConfiguration, match="`writers`"):
        Reader(platform.database, SYRF, Config(writers="declared"))
    with operations.rewrite(P1) as rewrite:
        with pytest.raises(errors.StatisticsInclusionRecalculationInProgress):
            platform.check(P1)
        rewrite.finish()
    platform.check(P1)


def test_a_document_that_the_stages_fail_on_stops_only_its_own_project(start, database):
    fragile = {
        "$map": {"input": "$Reservations", "in": STUDY["reservations"]["$cond"][1]["$map"]["in"]}
    }
    platform = start(with_stages({"$project": {**STUDY, "reservations": fragile}}))
    bad = {"_id": 1, "ProjectId": stored_id(P1), "Reservations": "none"}
    restarts = tools.metric("stream_restarts_total", cause="stream-stalled")
    platform.check(P1)
    database.pmStudy.insert_many([bad, {**bad, "_id": 2, "ProjectId": "nobody"}])
    platform.save_study(platform.new_study("p2"))
    assert platform.check(P2).read_source == "Materialized"
    with Projector(*platform.parts).running():
        with pytest.raises(errors.InvalidCatalogue, match=r"stages of syrf fail.*\$map"):
            platform.check(P1)
        assert {it["result"] for it in platform.admin.audit(P2)["families"].values()} == {
            "InParity"
        }
        database.pmStudy.delete_one({"_id": 1})
        eventually(lambda: platform.check(P1).read_source == "Materialized")
    assert tools.metric("stream_restarts_total", cause="stream-stalled") == restarts


def test_settings_that_the_stages_fail_on_are_invalid_and_hidden_from_strangers(start, database):
    fragile = [{"$project": {**PROJECT, "name": {"$concat": ["$Name", "!"]}}}]
    platform = start(with_stages({"$project": STUDY}, project_stages=fragile))
    database.pmProject.update_one({"_id": stored_id(P1)}, {"$set": {"Name": 7}})
    with pytest.raises(errors.InvalidSettings, match=r"\$concat"):
        platform.reader.query(P1, caller=SYSTEM)
    with pytest.raises(errors.StatisticsUnavailable):
        platform.reader.query(P1, caller="stranger")
    assert platform.check(P2).read_source == "Materialized"
    assert platform.admin.status()["projects"]


@pytest.mark.parametrize(
    "stages",
    [
        [{"$set": STUDY}, {"$unset": ["ProjectId", "Title"]}, {"$project": {"_id": 0}}],
        [{"$replaceWith": STUDY}],
        [{"$addFields": {"m": STUDY}}, {"$replaceRoot": {"newRoot": "$m"}}],
        [{"$set": {"all": "$$ROOT"}}, {"$replaceWith": "$all"}, {"$project": {"_id": 0, **STUDY}}],
    ],
    ids=["set", "replace", "nested", "root"],
)
def test_each_way_to_write_the_stages_sees_every_change(start, stages):
    platform = start(with_stages(*stages))
    for _ in range(30):
        platform.write_something()
    assert platform.check(P1).read_source == "Materialized"


def test_a_match_leaves_documents_out_until_they_pass_it(start, database):
    platform = start(with_stages({"$match": {"RemovedAt": None}}, {"$project": STUDY}))
    key = next(it for it, study in platform.studies.items() if study["search_id"] == guid("x1"))
    platform.check(P1)
    removal = {"$set": {"RemovedAt": datetime(2026, 1, 1)}}
    database.pmStudy.update_one({"_id": stored_id(key)}, removal)
    del platform.studies[key]
    assert platform.check(P1).read_source == "Materialized"


@pytest.mark.parametrize(
    ("stage", "complaint"),
    [
        ({"$lookup": {"from": "x", "as": "y", "pipeline": []}}, "by itself"),
        ({"$unwind": "$Screenings"}, "by itself"),
        ({"$out": "x"}, "writes a collection"),
        ({"$set": {"late": {"$lt": ["$Due", "$$NOW"]}}}, "while no document does"),
        ({"$set": {"ProjectId": "$Owner"}}, "changes ProjectId"),
        ({"$project": {"_id": "$Id"}}, "changes _id"),
        ({"$set": "text"}, "cannot take"),
        ("$set", "not a stage"),
    ],
)
def test_stages_that_could_not_be_kept_exact_are_refused(stage, complaint):
    with pytest.raises(errors.InvalidCatalogue, match=complaint):
        with_stages(stage)


def test_edited_stages_are_another_definition():
    assert with_stages({"$project": STUDY}).definitions == SYRF.definitions
    edited = with_stages({"$project": {**STUDY, "search_id": "$SearchId"}})
    assert not set(edited.definitions.values()) & set(SYRF.definitions.values())


@pytest.mark.parametrize("ids", [[1, 2, 3, 4], [ObjectId() for _ in range(4)]], ids=["int", "oid"])
def test_numbers_and_object_ids_serve_as_ids_without_any_stage(database, ids):
    project, member, shown, hidden = ids
    catalogue = platform_catalogue(
        "own", studies="s", projects="p", project_id=Tenant("owner", type(project))
    )
    searches = [{"id": shown}, {"id": hidden, "state": "deleted"}]
    database.p.insert_one({"_id": project, "members": [{"id": member}], "searches": searches})
    Admin(database, catalogue).init()
    Admin(database, catalogue).enable(project)
    votes = [{"member_id": member, "decision": "include"}]
    database.s.insert_many(
        {"owner": project, "search_id": it, "screenings": votes} for it in ids[2:]
    )
    wanted = (
        f"membership-screening@membership:{member}",
        f"search-population@systematic-search:{shown}",
    )
    with Reader(database, catalogue) as reader:
        own, search = reader.query(project, wanted, caller=SYSTEM)
    assert (own.values["included"], search.values["studies"]) == (1, 1)


def test_the_test_helper_checks_a_mapping(server_uri):
    rng = random.Random(1)
    plan = syrf.without_what_the_platform_lacks(generate.random_project(rng, "p1"))
    studies = [
        syrf.stored_study(syrf.with_guids(generate.random_study(rng, plan))) for _ in range(8)
    ]
    settings = [syrf.stored_project(syrf.with_guids(plan))]
    check_catalogue(SYRF, studies, settings=settings, uri=server_uri)
    studies[0]["ScreeningInfo"] = {"Screenings": [{"MemberId": "m1", "Decision": 5}]}
    with pytest.raises(AssertionError, match=r"cannot classify sample 0: screenings\.decision"):
        check_catalogue(SYRF, studies, settings=settings, uri=server_uri)
