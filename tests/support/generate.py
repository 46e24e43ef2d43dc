"""Seeded projects, studies and raw updates, as untidy as other programs may write them.

Members are m1, m2, ... (investigators u1, u2, ...), stages s1, ..., questions q1, ... and
searches x1, .... The first member is the owner, the first three are active, and the first search
is visible. No project lists the system question.
"""

from datetime import datetime

from bson import Binary, Code, DBRef, Decimal128, Int64, MaxKey, ObjectId, Regex, Timestamp

ARRAYS = ("screenings", "sessions", "reservations", "answers")
VISIBILITY = ("screening", "annotation", "screening_leaderboard", "annotation_leaderboard")
SYSTEM_QUESTION = "system-1"
# None of these is an id, a flag, a decision, a version or an array of objects.
JUNK = (
    *(0, -1, 2.5, float("nan"), float("inf"), Int64(-7), Decimal128("1.5")),
    *(ObjectId("0" * 24), Binary(b"\1", 5), Code("include"), Regex("a"), Timestamp(1, 1)),
    *(MaxKey(), DBRef("studies", 1), datetime(2020, 1, 1), {"a": 1}, [[]], ["include"], [None]),
)
_COUNTED_FIELDS = {
    "screenings": ("member_id", "decision"),
    "sessions": ("member_id", "stage_id", "completed", "reconciliation"),
    "reservations": ("member_id", "stage_id"),
    "answers": ("stage_id", "question_id", "version", "suppressed"),
}


def random_project(rng, project_id, *, members=4, stages=2, questions=3, searches=3):
    question_ids = [f"q{n + 1}" for n in range(questions)]
    return {
        "_id": project_id,
        "name": f"Project {project_id}",
        **_sometimes(rng, deleted_at=None, visibility=_visibility(rng)),
        "screening": random_thresholds(rng),
        "members": [_member(rng, n + 1) for n in range(members)],
        "searches": [_search(rng, n + 1) for n in range(searches)],
        "questions": [
            {"id": it, "text": f"Question {it}?", **_sometimes(rng, version=rng.randint(1, 2))}
            for it in question_ids
        ],
        "stages": [random_stage(rng, f"s{n + 1}", question_ids) for n in range(stages)],
    }


def random_thresholds(rng):
    return _sometimes(
        rng,
        min_votes=rng.choice([1, 1, 2, 2, 2.0, 3, 4, 5]),
        min_agreement=rng.choice([[0, 1], [1, 3], [1, 3], [1, 2], [3, 5], [1, 1]]),
    )


def random_stage(rng, stage_id, question_ids):
    options = _sometimes(
        rng,
        active=rng.random() < 0.85,
        mode=rng.choice(["both", "both", "both", "annotation", "annotation", "screening"]),
        session_target=rng.choice([None, 1, 2, 3]),
        max_in_progress=rng.choice([None, 0, 1, 3, 100]),
        hide_excluded=rng.random() < 0.3,
        included_only=rng.random() < 0.25,
        system_questions=rng.choice([[], [], [SYSTEM_QUESTION]]),
        excluded_grouping=rng.choice(["with_unexcluded", "separate", "unavailable"]),
        self_reconciliation=rng.random() < 0.5,
        visibility=_visibility(rng, 0.3),
    )
    questions = [it for it in question_ids if rng.random() < 0.7]
    return {"id": stage_id, "name": f"Stage {stage_id}", "questions": questions, **options}


def random_study(rng, project, study_id=None, *, malformed=False, nulls=True):
    """`malformed` spoils one array. Without `nulls`, `$push` works on every array."""
    study = {
        "_id": f"study-{rng.getrandbits(64):016x}" if study_id is None else study_id,
        "project_id": project["_id"],
        "search_id": _some_id(rng, project, "searches"),
        "title": f"Title {rng.randrange(1000)}",
    }
    for name in ARRAYS:
        if rng.random() < 0.9:
            study[name] = None if nulls and rng.random() < 0.05 else _array(rng, project, name)
    if malformed:
        name = rng.choice(ARRAYS)
        study[name] = _malformed_array(rng, project, name)
    return study


def random_update(rng, project, *, malformed=False):
    """An update document or pipeline that the server accepts for any generated study."""
    name = rng.choice((*ARRAYS, "screenings", "sessions"))
    if malformed:
        return {"$set": {name: _malformed_array(rng, project, name)}}
    # $push and $pull refuse a null, so pipelines stand in for them.
    present = {"$cond": [{"$isArray": f"${name}"}, f"${name}", []]}
    roll = rng.random()
    if roll < 0.4:
        added = {"$literal": [_entry(rng, project, name)]}
        return [{"$set": {name: {"$concatArrays": [present, added]}}}]
    if roll < 0.5:
        others = {"$ne": ["$$this.member_id", {"$literal": _some_id(rng, project, "members")}]}
        return [{"$set": {name: {"$filter": {"input": present, "cond": others}}}}]
    if roll < 0.8:
        return {"$set": {it: _array(rng, project, it) for it in (name, rng.choice(ARRAYS))}}
    return rng.choice(
        [
            {"$set": {name: None}},
            {"$unset": {name: ""}},
            {"$set": {"search_id": _some_id(rng, project, "searches")}},
            {"$set": {"title": f"Title {rng.randrange(1000)}"}},
        ]
    )


def _sometimes(rng, chance=0.8, **fields):
    return {name: value for name, value in fields.items() if rng.random() < chance}


def _visibility(rng, chance=0.6):
    return _sometimes(rng, chance, **{it: rng.choice(["members", "admins"]) for it in VISIBILITY})


def _member(rng, number):
    role = _sometimes(rng, role=rng.choice(["admin", "reviewer", "reviewer"]))
    return {
        "id": f"m{number}",
        "investigator_id": f"u{number}",
        "name": f"Member {number}",
        **({"role": "owner"} if number == 1 else role),
        **(_sometimes(rng, 0.5, active=rng.random() < 0.5) if number > 3 else {}),
    }


def _search(rng, number):
    state = rng.choice(["visible", "visible", "importing", "deleted"]) if number > 1 else "visible"
    return {"id": f"x{number}", "name": f"Search {number}", **_sometimes(rng, state=state)}


def _some_id(rng, project, name):
    """Now and then one that the project no longer lists."""
    listed = project.get(name)
    return rng.choice(listed)["id"] if listed and rng.random() < 0.92 else "$removed.id"


def _array(rng, project, name):
    most = {"screenings": 6, "sessions": 7, "reservations": 3, "answers": 5}[name]
    return [_entry(rng, project, name) for _ in range(rng.randint(0, most))]


def _flag(rng, chance):
    return True if rng.random() < chance else rng.choice([False, False, False, None])


def _entry(rng, project, name):
    entry = {
        "member_id": _some_id(rng, project, "members"),
        "stage_id": _some_id(rng, project, "stages"),
    }
    if name == "screenings":
        return {**entry, "decision": rng.choice(["include", "exclude"])}
    if name == "sessions":
        return entry | _sometimes(rng, completed=_flag(rng, 0.75), reconciliation=_flag(rng, 0.2))
    if name == "reservations":
        # None has expired, or a projector would change the studies under the test.
        return {**entry, "expires_at": datetime(rng.choice([2090, 2100]), 1, 1)}
    return {
        **entry,
        "question_id": SYSTEM_QUESTION
        if rng.random() < 0.1
        else _some_id(rng, project, "questions"),
        "value": rng.choice(["yes", "no", 3, None]),
        **_sometimes(
            rng, version=rng.choice([1, 1, 1.0, 2, Int64(2)]), suppressed=_flag(rng, 0.25)
        ),
    }


def _malformed_array(rng, project, name):
    junk, roll = rng.choice(JUNK), rng.random()
    if roll < 0.2:
        return junk
    if roll < 0.3:
        return [*_array(rng, project, name), rng.choice([None, "text", 1, []])]
    field = rng.choice(_COUNTED_FIELDS[name])
    if not field.endswith("_id") and rng.random() < 0.4:
        junk = "maybe"
    return [*_array(rng, project, name), {**_entry(rng, project, name), field: junk}]
