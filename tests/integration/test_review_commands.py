"""Every command through the real hook, with its ledger reason and the read that follows."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from pymongo import AsyncMongoClient

from tests.support import oracle
from truetally.core.errors import (
    DocumentExists,
    DocumentNotFound,
    InvalidCommand,
    OperationConflict,
    StatisticsUnavailable,
)
from truetally.hook import AsyncHook, Hook
from truetally.projector import Admin
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE
from truetally.review import commands as do
from truetally.review.commands import Answer

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
A, B, C = (("p", 1, member, "s") for member in "abc")


class Review:
    def __init__(self, database, reader):
        self.database, self.reader = database, reader
        self.admin, self.hook = Admin(database, CATALOGUE), Hook(database, CATALOGUE)

    @property
    def project(self):
        return self.database.projects.find_one({"_id": "p"})

    @property
    def study(self):
        return self.database.studies.find_one({"_id": 1})

    def run(self, command, reason):
        """Applies it, then checks the ledger and every block of the very next read."""
        receipt = self.hook.apply(command)
        entries = {it["operation"]: it["reason"] for it in self.admin.ledger("p", 100)}
        assert receipt.reason == entries[receipt.operation_id] == reason
        project, studies = self.project, list(self.database.studies.find())
        selections, tracking = (
            oracle.all_selections(project, studies),
            self.admin.switches()["tracking"],
        )
        bundle = self.reader.query("p", selections, caller=SYSTEM)
        assert bundle.read_source == "Materialized"
        for it in selections:
            assert bundle[it] == oracle.expected(project, studies, it, tracking), it
        return bundle

    def refuses(self, command, error, message):
        before = self.project, self.study
        with pytest.raises(error, match=message):
            self.hook.apply(command)
        assert (self.project, self.study) == before

    def answers(self):
        return [(it["question_id"], it["version"], it["value"]) for it in self.study["answers"]]


@pytest.fixture
def review(database):
    with Reader(database, CATALOGUE) as reader:
        review = Review(database, reader)
        review.admin.init()
        project = do.create_project(
            "p",
            members=[{"id": it, "investigator_id": f"u-{it}", "note": "kept"} for it in "abc"],
            searches=[{"id": "x"}, {"id": "hidden", "state": "importing"}],
            questions=[{"id": "q"}, {"id": "r"}],
            stages=[{"id": "s", "questions": ["q", "r"], "note": "kept"}],
        )
        review.hook.apply(project)
        review.hook.apply(do.create_study("p", {"_id": 1, "search_id": "x", "doi": "kept"}))
        review.admin.enable("p")
        yield review


def test_studies_and_votes(review):
    review.run(do.add_search("p", "y"), "search-added")
    bundle = review.run(do.create_study("p", {"_id": 2, "search_id": "y"}), "studies-imported")
    assert bundle["search-population@project"] == {"studies": 2, "searches": 2}
    review.run(do.complete_session(*A), "annotation-session-completed")
    review.run(do.submit_vote(*A, "exclude"), "screening-submitted")
    bundle = review.run(do.submit_vote(*B, "exclude"), "screening-submitted")
    assert bundle["stage-annotation@stage:s"]["excluded"]["in_progress"] == 1
    bundle = review.run(do.submit_vote(*B, "include"), "screening-corrected")
    assert bundle["project-screening@project"]["conflicted"] == 1
    bundle = review.run(do.reset_vote("p", 1, "a"), "screening-reset")
    assert bundle["reviewer-screening@membership:a"]["screened"] == 0
    bundle = review.run(do.delete_study("p", 1), "study-deleted")
    assert bundle["project-screening@project"]["total"] == 1


def test_a_vote_mends_the_entry_that_counts_and_a_reset_removes_every_repeat(review):
    votes = [{"member_id": "a", "decision": it, "note": it} for it in ("include", "maybe")]
    review.database.studies.update_one({"_id": 1}, {"$set": {"screenings": votes}})
    review.hook.apply(do.submit_vote(*A, "exclude"))
    mended = {"member_id": "a", "stage_id": "s", "decision": "exclude", "note": "maybe"}
    assert (review.study["screenings"], review.study["doi"]) == ([votes[0], mended], "kept")
    review.hook.apply(do.reset_vote("p", 1, "a"))
    assert review.study["screenings"] == []


def test_candidate_and_reconciliation_sessions_keep_their_answers_apart(review):
    review.run(do.start_session(*A), "annotation-session-started")
    review.refuses(do.start_session(*A), InvalidCommand, "has started")
    review.run(do.save_session(*A, [Answer("q", 1), Answer("r", 2)]), "annotation-session-saved")
    repeated = [Answer("q", 3), {"question_id": "q", "value": "$4"}]
    review.run(do.complete_session(*A, repeated), "annotation-session-completed")
    review.run(do.start_session(*A, reconciliation=True), "domain-reconciliation-started")
    saved = do.save_session(*A, [Answer("q", 5)], reconciliation=True)
    review.run(saved, "domain-reconciliation-saved")
    completed = do.complete_session(*A, reconciliation=True)
    bundle = review.run(completed, "domain-reconciliation-completed")
    assert bundle["derived-summary@stage:s"]["reconciliation_percent"] == 100
    assert review.answers() == [("q", 1, 3), ("q", 1, "$4"), ("q", 1, 5)]
    review.run(do.delete_session(*A), "annotation-session-deleted")
    assert review.answers() == [("q", 1, 5)]
    review.run(do.delete_session(*A, reconciliation=True), "domain-reconciliation-deleted")
    assert (review.study["sessions"], review.study["answers"]) == ([], [])


def test_a_new_question_version_keeps_old_answers_and_sessions(review):
    review.hook.apply(do.complete_session(*A, [Answer("q", "old"), Answer("r", "old")]))
    review.database.studies.update_one({"_id": 1}, {"$set": {"answers.1.note": "kept"}})
    bundle = review.run(do.change_question("p", "q", "Reworded?"), "definition-changed")
    assert bundle["reviewer-annotation@membership-stage:a:s"]["completed"] == 1
    saved = do.save_session(*A, [Answer("q", "new"), Answer("r", "new")])
    review.run(saved, "annotation-session-saved")
    assert review.answers() == [("q", 1, "old"), ("q", 2, "new"), ("r", 1, "new")]
    assert review.study["answers"][2]["note"] == "kept"
    review.run(do.change_question("p", "q", "Typo?", new_version=False), "definition-changed")
    assert review.project["questions"][0] == {"id": "q", "text": "Typo?", "version": 2}


def test_changing_and_suppressing_answers(review):
    review.hook.apply(do.save_session(*A, [Answer("q", 1), Answer("r", 2), Answer("r", 3)]))
    review.refuses(do.change_answer(*A, "r", 9), InvalidCommand, "position")
    review.run(do.change_answer(*A, "r", 9, position=1), "annotation-content-changed")
    assert review.answers() == [("q", 1, 1), ("r", 1, 2), ("r", 1, 9)]
    for suppressed in (True, False):
        bundle = review.run(do.suppress_answer(*A, "q", suppressed), "annotation-content-changed")
        assert bundle["question-answers@project-question:q"]["suppressed"] == suppressed


def test_reservations_fill_a_study_only_under_tracking(review):
    allocated, later = "annotation-reservation-allocated", NOON + timedelta(seconds=1)
    review.hook.apply(do.change_stage("p", "s", session_target=1))
    review.run(do.allocate_reservation(*A, NOON), allocated)
    review.run(do.allocate_reservation(*B, NOON), allocated)
    review.admin.set_switch("tracking", True)
    review.refuses(do.allocate_reservation(*C, NOON), InvalidCommand, "full")
    review.run(do.allocate_reservation(*B, later), allocated)
    review.run(do.expire_reservations("p", 1, NOON), "annotation-reservation-expired")
    assert [it["member_id"] for it in review.study["reservations"]] == ["b"]
    review.run(do.release_reservation(*B), "annotation-reservation-released")
    review.run(do.allocate_reservation(*C, NOON), allocated)
    review.run(do.time_out_reservation(*C), "annotation-reservation-timed-out")
    assert review.study["reservations"] == []
    review.admin.set_switch("tracking", False)
    review.hook.apply(do.start_session(*A))
    review.refuses(do.allocate_reservation(*C, NOON), InvalidCommand, "full")


@pytest.mark.parametrize("start", [do.start_session, do.save_session, do.complete_session])
def test_a_session_cannot_start_on_a_full_study(review, start):
    review.hook.apply(do.change_stage("p", "s", session_target=1))
    review.hook.apply(do.allocate_reservation(*A, NOON))
    review.admin.set_switch("tracking", True)
    review.refuses(start(*B), InvalidCommand, "full")
    review.hook.apply(start(*A))
    review.admin.set_switch("tracking", False)
    review.refuses(start(*B), InvalidCommand, "full")
    review.run(do.complete_session(*A), "annotation-session-completed")
    review.hook.apply(start(*B, reconciliation=True))


def test_a_stage_limited_to_included_studies(review):
    changed, summary = "stage-configuration-changed", "derived-summary@stage:s"
    review.hook.apply(do.create_study("p", {"_id": 2, "search_id": "x"}))
    bundle = review.run(do.change_stage("p", "s", included_only=True, session_target=1), changed)
    assert bundle[summary]["pool"] == 0
    for refused in (do.start_session(*A), do.allocate_reservation(*A, NOON)):
        review.refuses(refused, InvalidCommand, "only included")
    for seat in (A, B):
        review.hook.apply(do.submit_vote(*seat, "include"))
    bundle = review.run(do.complete_session(*A), "annotation-session-completed")
    assert (bundle[summary]["pool"], bundle[summary]["annotation_percent"]) == (1, 100)
    assert review.run(do.submit_vote(*B, "exclude"), "screening-corrected")[summary]["pool"] == 0


def test_system_questions_are_counted_though_the_project_does_not_list_them(review):
    raw = {"member_id": "b", "stage_id": "s", "question_id": "cohort", "version": 3}
    review.database.studies.update_one({"_id": 1}, {"$push": {"answers": raw}})
    review.hook.apply(do.change_stage("p", "s", system_questions=["species"]))
    for value in ("rat", "mouse"):
        saved = do.save_session(*A, [Answer("species", value)])
        bundle = review.run(saved, "annotation-session-saved")
    for scope in ("project-question:species", "stage-question-version:s:cohort:3"):
        assert bundle[f"question-answers@{scope}"] == {"answers": 1, "studies": 1, "suppressed": 0}
    with pytest.raises(StatisticsUnavailable):
        review.reader.query("p", ["question-answers@project-question:other"], caller=SYSTEM)


def test_a_deactivated_member_reads_and_adds_nothing_and_still_counts(review):
    review.hook.apply(do.change_member("p", "a", role="owner"))
    review.hook.apply(do.submit_vote(*A, "include"))
    bundle = review.run(do.change_member("p", "a", active=False), "membership-changed")
    assert bundle["reviewer-screening@membership:a"]["screened"] == 1
    for read in (review.reader.query, review.reader.history, review.reader.export):
        with pytest.raises(StatisticsUnavailable):
            read("p", caller="u-a")
    review.refuses(do.submit_vote(*A, "exclude"), InvalidCommand, "deactivated")
    review.hook.apply(do.change_member("p", "a", active=True))
    assert review.reader.query("p", caller="u-a").blocks


def test_a_change_of_settings_shows_in_the_next_stored_read(review):
    stage_changed = "stage-configuration-changed"
    review.hook.apply(do.submit_vote(*C, "exclude"))
    thresholds = do.set_thresholds("p", min_votes=1, min_agreement=(1, 2))
    bundle = review.run(thresholds, "screening-configuration-changed")
    assert bundle["project-screening@project"]["excluded"] == 1
    bundle = review.run(do.change_stage("p", "s", excluded_grouping="separate"), stage_changed)
    assert bundle["reviewer-annotation@membership-stage:a:s"]["excluded"]["total"] == 1
    review.run(do.add_stage("p", "t", session_target=3, questions=["q"]), stage_changed)
    review.run(do.add_question("p", "n", "New?", stages=["t", "s"]), "definition-changed")
    assert [it["questions"] for it in review.project["stages"]] == [["q", "r", "n"], ["q", "n"]]
    review.run(do.remove_stage("p", "t"), stage_changed)
    assert [it["note"] for it in review.project["stages"]] == ["kept"]
    review.run(do.add_member("p", "$d", "u-d"), "membership-changed")
    bundle = review.run(do.remove_member("p", "c"), "membership-changed")
    assert bundle["derived-summary@project"]["excluded"] == 1
    review.run(do.reset_vote("p", 1, "c"), "screening-reset")
    review.run(do.submit_vote("p", 1, "$d", "s", "include"), "screening-submitted")


def test_permissions_change_with_the_next_read(review):
    def may_read():
        try:
            review.reader.query("p", ["stage-annotation@stage:s"], caller="u-a")
        except StatisticsUnavailable:
            return False
        return True

    changed = "statistics-authorization-changed"
    for command, reason, wanted in [
        (do.set_visibility("p", screening="admins"), changed, False),
        (do.set_visibility("p", "s", screening="members"), changed, True),
        (do.set_visibility("p", "s", screening=None), changed, False),
        (do.change_member("p", "a", role="admin"), "membership-changed", True),
        (do.remove_member("p", "a"), "membership-changed", False),
    ]:
        review.run(command, reason)
        assert may_read() is wanted


def test_refusals_name_the_cause_and_change_nothing(review):
    review.database.projects.insert_many([{"_id": "other"}, {"_id": "gone", "deleted_at": NOON}])
    review.database.studies.insert_many(
        [
            {"_id": "unseen", "project_id": "p", "search_id": "hidden"},
            {"_id": "broken", "project_id": "p", "screenings": "none"},
            {"_id": "orphan", "project_id": "gone"},
        ]
    )
    for command, error, message in [
        (do.submit_vote("p", 1, "z", "s", "include"), InvalidCommand, "no member 'z'"),
        (do.start_session("p", 1, "a", "z"), InvalidCommand, "no stage 'z'"),
        (do.save_session(*A, [Answer("z", 1)]), InvalidCommand, "no question 'z'"),
        (do.save_session(*A, [Answer("q", 1, version=2)]), InvalidCommand, "no version 2"),
        (do.change_answer(*A, "q", 1), InvalidCommand, "no answer"),
        (do.delete_session(*A), InvalidCommand, "no candidate session"),
        (do.release_reservation(*A), InvalidCommand, "no reservation"),
        (do.reset_vote("p", 1, "a"), InvalidCommand, "no vote"),
        (do.submit_vote("p", "unseen", "a", "s", "include"), InvalidCommand, "importing"),
        (do.submit_vote("p", "broken", "a", "s", "include"), InvalidCommand, "`screenings`"),
        (do.delete_study("p", 2), DocumentNotFound, "no study"),
        (do.delete_study("p", {"$ne": None}), DocumentNotFound, "no study"),
        (do.delete_study("other", 1), DocumentNotFound, "no document"),
        (do.delete_study("gone", "orphan"), InvalidCommand, "is deleted"),
        (do.create_study("z", {"_id": 2, "search_id": "x"}), DocumentNotFound, "no project"),
        (do.create_study("p", {"_id": 1, "search_id": "x"}), DocumentExists, "exists"),
        (do.create_study("p", {"_id": 2, "search_id": "z"}), InvalidCommand, "no search"),
        (do.create_study("p", {"_id": 2, "search_id": "hidden"}), InvalidCommand, "importing"),
        (do.create_project("p"), DocumentExists, "exists"),
        (do.set_thresholds("gone", min_votes=1), InvalidCommand, "is deleted"),
        (do.set_thresholds("p", min_votes=0), InvalidCommand, "min_votes"),
        (do.change_stage("p", "s", mode="all"), InvalidCommand, "mode"),
        (do.change_stage("p", "s", questions=["z"]), InvalidCommand, "no question"),
        (do.change_stage("p", "z", active=False), InvalidCommand, "no stage"),
        (do.add_member("p", "a", "u-z"), DocumentExists, "member 'a'"),
        (do.change_member("p", "a", role="root"), InvalidCommand, "role"),
    ]:
        review.refuses(command, error, message)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: do.submit_vote(*A, "maybe"), "decision"),
        (lambda: do.submit_vote("p", 1, {"$ne": ""}, "s", "include"), "member_id"),
        (lambda: do.save_session(*A, [{"question": "q"}]), "question_id and a value"),
        (lambda: do.allocate_reservation(*A, "noon"), "datetime"),
        (lambda: do.create_study("p", {"search_id": "x"}), "_id"),
        (lambda: do.create_study("p", {"_id": 2, "search_id": "x", "sessions": 1}), "sessions"),
        (lambda: do.create_study("p", {"_id": 2, "search_id": "x", "project_id": "o"}), "project"),
        (lambda: do.create_project("p", members=[{"name": "no id"}]), "members"),
        (lambda: do.change_stage("p", "s", target=2), "session_target"),
        (lambda: do.set_visibility("p", screening="everyone"), "members, admins"),
    ],
)
def test_bad_arguments_are_refused_before_any_database_call(build, message):
    with pytest.raises(InvalidCommand, match=message):
        build()


def test_a_repeat_may_differ_in_creation_time_and_set_order_but_not_in_answer_order(review):
    def repeats(name, first, second):
        review.hook.apply(first, operation=name)
        return review.hook.apply(second, operation=name).replayed

    study = {"_id": 2, "search_id": "x"}
    stamped = [do.create_study("p", {**study, "created_at": it}) for it in (NOON, datetime.max)]
    assert repeats("study", *stamped)
    review.hook.apply(do.add_stage("p", "t"))
    asked = [do.add_question("p", "n", "New?", stages=list(it)) for it in ("st", "ts")]
    assert repeats("question", *asked)
    answers = [Answer("q", 1), Answer("q", 2)]
    with pytest.raises(OperationConflict):
        repeats("answers", do.save_session(*A, answers), do.save_session(*A, answers[::-1]))


def test_a_vote_fetches_only_the_settings_that_it_needs(review):
    fetched = review.database.projects.find_one("p", do.submit_vote(*B, "include").settings_fields)
    arrays = {name: [it["id"] for it in fetched[name]] for name in fetched if name != "_id"}
    assert arrays == {"members": ["b"], "stages": ["s"], "searches": ["hidden"]}


@pytest.mark.anyio
async def test_the_async_hook_runs_the_same_commands(review, uri):
    async with AsyncMongoClient(uri) as client:
        hook = AsyncHook(client.get_database(), CATALOGUE)
        assert (await hook.apply(do.submit_vote(*A, "include"))).reason == "screening-submitted"
    assert review.study["screenings"][0]["decision"] == "include"


def test_the_example_in_the_manual_runs(database, uri):
    page = (Path(__file__).parents[2] / "docs" / "catalogue.md").read_text()
    Admin(database, CATALOGUE).init()
    names = {"uri": uri}
    exec(page.split("```python")[1].split("```")[0], names)
    names["hook"].store.database.client.close()
    with Reader(database, CATALOGUE) as reader:
        bundle = reader.query("stroke", caller="investigator-1")
    assert bundle["derived-summary@stage:s1"]["annotation_percent"] == 100
