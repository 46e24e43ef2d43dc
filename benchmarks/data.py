"""Seeded projects and studies."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from pymongo.database import Database

from truetally.projector import Admin
from truetally.review import CATALOGUE
from truetally.store.config import Config

Document = dict[str, Any]

LARGE = {"members": 200, "stages": 10, "questions": 300, "searches": 100}
_WORDS = [
    "stroke",
    "infarct",
    "model",
    "rat",
    "mouse",
    "dose",
    "lesion",
    "volume",
    "outcome",
    "trial",
    "cortex",
    "injury",
]
ABSTRACTS = [" ".join(random.Random(n).choices(_WORDS, k=250)) for n in range(50)]


def project(
    name: str, members: int = 10, stages: int = 2, questions: int = 10, searches: int = 3
) -> Document:
    question_ids = [f"q{n}" for n in range(questions)]
    return {
        "_id": name,
        "name": name,
        "members": [
            {"id": f"m{n}", "investigator_id": f"u{n}", "name": f"Reviewer {n}", "role": "admin"}
            for n in range(members)
        ],
        "searches": [{"id": f"x{n}", "name": f"Search {n}"} for n in range(searches)],
        "questions": [{"id": it, "version": 1, "text": f"Question {it}?"} for it in question_ids],
        "stages": [
            {"id": f"s{n}", "name": f"Stage {n}", "questions": question_ids[n::stages]}
            for n in range(stages)
        ],
    }


def study(rng: random.Random, owner: Document, number: int, answers: int = 0) -> Document:
    """About 2 KB. Most have two votes, and half of the included ones are being annotated."""
    members = [member["id"] for member in rng.sample(owner["members"], 4)]
    leaning = rng.choice((0.1, 0.1, 0.9))
    votes = [
        {
            "member_id": it,
            "stage_id": "s0",
            "decision": ("exclude", "include")[rng.random() < leaning],
        }
        for it in members[: rng.choice((0, 1, 2, 2, 2, 2, 3))]
    ]
    document = {
        "_id": f"{owner['_id']}-{number}",
        "project_id": owner["_id"],
        "search_id": rng.choice(owner["searches"])["id"],
        "title": f"Study {number}",
        "abstract": rng.choice(ABSTRACTS),
        "screenings": votes,
    }
    if answers or (leaning > 0.5 and len(votes) > 1 and rng.random() < 0.5):
        document.update(_annotations(rng, rng.choice(owner["stages"]), members, answers))
    return document


def varied_study(rng: random.Random, owner: Document, number: int) -> Document:
    """With 40 members, nearly every one has its own votes, sessions, reservations and answers."""
    members = [member["id"] for member in rng.sample(owner["members"], 10)]
    stage = rng.choice(owner["stages"])
    return {
        **study(rng, owner, number),
        "screenings": [
            {"member_id": it, "stage_id": "s0", "decision": rng.choice(("include", "exclude"))}
            for it in members[: rng.randint(2, 4)]
        ],
        "reservations": [
            {"member_id": it, "stage_id": stage["id"]} for it in members[4 : rng.randint(4, 6)]
        ],
        **_annotations(rng, stage, members[6:], answers=rng.randint(1, 6)),
    }


def _annotations(rng: random.Random, stage: Document, members: list[str], answers: int) -> Document:
    sessions = [
        {
            "member_id": it,
            "stage_id": stage["id"],
            "completed": rng.random() < 0.8,
            "reconciliation": False,
        }
        for it in members[: rng.choice((1, 2, 2))]
    ]
    if len(sessions) == 2 and rng.random() < 0.3:
        sessions.append({**sessions[0], "member_id": members[3], "reconciliation": True})
    asked = rng.choices(stage["questions"], k=answers) if answers else stage["questions"][:5]
    given = [
        {
            "member_id": session["member_id"],
            "stage_id": stage["id"],
            "question_id": question,
            "version": 1,
            "suppressed": rng.random() < 0.02,
            "value": rng.choice(_WORDS),
        }
        for session in (sessions[:1] if answers else sessions)
        for question in asked
    ]
    return {"sessions": sessions, "answers": given}


def studies(owners: list[Document], each: int, answers: int = 0) -> Iterator[Document]:
    rng = random.Random(len(owners) * each)
    return (study(rng, owner, number, answers) for number in range(each) for owner in owners)


def insert(database: Database[Any], name: str, documents: Iterable[Document]) -> None:
    remaining = iter(documents)
    while batch := list(islice(remaining, 2_000)):
        database[name].insert_many(batch, ordered=False)


def fill(database: Database[Any], owners: list[Document], each: int, answers: int = 0) -> Admin:
    admin = Admin(database, CATALOGUE, Config(backfills_per_second=10_000))
    admin.init()
    insert(database, "projects", owners)
    insert(database, "studies", studies(owners, each, answers))
    return admin


def load(database: Database[Any], owners: list[Document], each: int, answers: int = 0) -> Admin:
    """Adds the projects with their studies, and enables them."""
    admin = fill(database, owners, each, answers)
    if len(owners) > 1:
        admin.enable_all()
    else:
        admin.enable(owners[0]["_id"])
    return admin


def raw_vote(database: Database[Any], rng: random.Random, name: str, among: int) -> None:
    """Casts or withdraws a vote, as a program that knows nothing of Truetally would."""
    vote = {"member_id": "m0", "stage_id": "s0", "decision": rng.choice(("include", "exclude"))}
    others = {"$filter": {"input": "$screenings", "cond": {"$ne": ["$$this.member_id", "m0"]}}}
    flipped = {
        "$cond": [
            {"$in": ["m0", "$screenings.member_id"]},
            others,
            {"$concatArrays": [others, [vote]]},
        ]
    }
    database.studies.update_one(
        {"_id": f"{name}-{rng.randrange(among)}"}, [{"$set": {"screenings": flipped}}]
    )
