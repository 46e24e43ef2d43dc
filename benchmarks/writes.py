"""A hooked vote against the same vote without the hook, and what a plain writer pays."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from prometheus_client import REGISTRY
from pymongo import UpdateOne, WriteConcern
from pymongo.database import Database
from pymongo.read_concern import ReadConcern

from benchmarks import data
from benchmarks.harness import Bench, Result, alternate, p95, require_equal
from benchmarks.reads import check
from truetally.hook import Hook
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import find_one
from truetally.mongo.statements import Statement, execute
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE, commands
from truetally.store.config import Config

Vote = Callable[[str, str, str], object]

_WRITERS = (1, 2, 5, 10)
_ROUNDS = 5
_TRANSACTION = {"read_concern": ReadConcern("snapshot"), "write_concern": WriteConcern("majority")}


class Timing(NamedTuple):
    p95_ms: float
    per_second: float
    retries: float


class Baselines:
    """The checks and the write of `submit_vote`, by hand."""

    def __init__(self, database: Database[Any]) -> None:
        self._client = database.client
        self._studies, self._projects = database.studies, database.projects
        self._counters = database.create_collection("counters")
        self._entries = database.create_collection("entries")

    def plain(
        self, study_id: str, member: str, decision: str, session: Any = None
    ) -> tuple[Any, Any]:
        before, votes = self._decide(study_id, member, decision, session)
        update = {"$set": {"screenings": votes}}
        self._studies.update_one({"_id": study_id}, update, session=session)
        return before, votes

    def _decide(self, study_id: str, member: str, decision: str, session: Any) -> tuple[Any, Any]:
        study = run_sync(find_one(self._studies, {"_id": study_id}, None, session))
        wanted = {
            "deleted_at": 1,
            "members": {"$elemMatch": {"id": member}},
            "stages": {"$elemMatch": {"id": "s0"}},
            "searches": {"$elemMatch": {"id": study["search_id"]}},
        }
        assert run_sync(find_one(self._projects, {"_id": "p"}, wanted, session))["members"]
        votes = [vote for vote in study["screenings"] if vote["member_id"] != member]
        votes.append({"member_id": member, "stage_id": "s0", "decision": decision})
        return study["screenings"], votes

    def in_transaction(self, *vote: str) -> None:
        with self._client.start_session() as session:
            session.with_transaction(lambda it: self.plain(*vote, it), **_TRANSACTION)

    def with_an_insert(self, *vote: str) -> None:
        """The least that any ledger could add: an empty entry, in the update's round trip."""

        def work(session: Any) -> None:
            update = {"$set": {"screenings": self._decide(*vote, session)[1]}}
            statements = [
                Statement("update", self._studies, {"_id": vote[0]}, update),
                Statement("insert", self._entries, {}, {}),
            ]
            run_sync(execute(statements, session, together=True))

        with self._client.start_session() as session:
            session.with_transaction(work, **_TRANSACTION)

    def with_shared_rows(self, *vote: str) -> None:
        def work(session: Any) -> None:
            moves: dict[str, Counter[str]] = {"project": Counter()}
            for sign, votes in zip((-1, 1), self.plain(*vote, session), strict=True):
                includes = sum(it["decision"] == "include" for it in votes)
                for row in ("project", *(it["member_id"] for it in votes)):
                    moves.setdefault(row, Counter())[f"{includes}_{len(votes)}"] += sign
            writes = [
                UpdateOne({"_id": row}, {"$inc": it}, upsert=True) for row, it in moves.items()
            ]
            self._counters.bulk_write(writes, session=session)

        with self._client.start_session() as session:
            session.with_transaction(work, **_TRANSACTION)


def _retries() -> float:
    return REGISTRY.get_sample_value("truetally_transaction_retries_total") or 0


def _race(arms: dict[str, Vote], writers: int, each: int, studies: int | None) -> dict[str, Timing]:
    """With `studies`, no two writers share one. Without, all write the same."""
    latencies: dict[str, list[float]] = {name: [] for name in arms}
    elapsed: Counter[str] = Counter()
    retries: Counter[str] = Counter()
    # Each vote reverses the writer's last on that study, so that none is a no-op.
    turns: Counter[tuple[int, int]] = Counter()

    def write(name: str, writer: int, seed: int) -> None:
        rng = random.Random(f"{name}{writer}{seed}")
        for _ in range(each):
            number = rng.randrange(writer, studies, writers) if studies else 0
            turns[writer, number] += 1
            decision = ("include", "exclude")[turns[writer, number] % 2]
            started = time.perf_counter()
            arms[name](f"p-{number}", f"m{writer}", decision)
            latencies[name].append(1000 * (time.perf_counter() - started))

    with ThreadPoolExecutor(writers) as pool:
        for seed in range(_ROUNDS):
            for name in arms:
                started, retried = time.perf_counter(), _retries()
                list(
                    pool.map(
                        write, [name] * writers, range(writers), [seed + 10 * writers] * writers
                    )
                )
                elapsed[name] += time.perf_counter() - started
                retries[name] += _retries() - retried
    return {
        name: Timing(p95(it), len(it) / elapsed[name], retries[name])
        for name, it in latencies.items()
    }


def votes(bench: Bench) -> Iterator[Result]:
    studies = bench.size(20_000, least=100)
    with bench.database("writes") as database:
        data.load(database, [data.project("p")], studies)
        hook, by_hand = Hook(database, CATALOGUE), Baselines(database)
        arms: dict[str, Vote] = {
            "hook": lambda key, member, it: hook.apply(
                commands.submit_vote("p", key, member, "s0", it)
            ),
            "transaction": by_hand.in_transaction,
            "plain": by_hand.plain,
            "floor": by_hand.with_an_insert,
        }
        for among, label in ((studies, "different studies"), (None, "one study")):
            for writers in _WRITERS:
                is_contended = writers == 10 and among is not None
                racing = {**arms, "shared": by_hand.with_shared_rows} if is_contended else arms
                times = _race(racing, writers, bench.size(300 // writers, least=4), among)
                work, ours = (
                    f"Vote p95, {writers} writer{'s' * (writers > 1)}, {label}",
                    times["hook"],
                )
                yield Result(
                    work,
                    ours.p95_ms,
                    "ms",
                    "same transaction, no hook",
                    times["transaction"].p95_ms,
                    "cost",
                    1.25,
                )
                if among:
                    require_equal(ours.retries, 0, "write conflicts between different studies")
                    yield Result(
                        work, ours.p95_ms, "ms", "no transaction", times["plain"].p95_ms, "cost"
                    )
                    floor, unhooked = times["floor"].p95_ms, times["transaction"].p95_ms
                    label_of_floor = f"{work}: floor, one empty insert more"
                    yield Result(
                        label_of_floor, floor, "ms", "same transaction, no hook", unhooked, "cost"
                    )
                if is_contended:
                    shared = times["shared"].per_second
                    yield Result(
                        "Votes, 10 writers",
                        ours.per_second,
                        "votes/s",
                        "transaction with shared rows",
                        shared,
                        target=4,
                    )
                    yield Result(
                        "Votes, 10 writers, no hook",
                        times["transaction"].per_second,
                        "votes/s",
                        "transaction with shared rows",
                        shared,
                    )
        with Reader(database, CATALOGUE, Config(catch_up_seconds=60)) as reader:
            check(database, reader.query("p", caller=SYSTEM), "p")


def other_writers(bench: Bench) -> Iterator[Result]:
    size, rng = bench.size(20_000), random.Random(3)
    with bench.database("counted") as counted, bench.database("bare") as bare:
        data.load(counted, [data.project("p")], size)
        data.insert(bare, "studies", data.studies([data.project("p")], size))
        bare.studies.create_index([("project_id", 1), ("search_id", 1)])
        both = {"counted": counted, "bare": bare}
        one = {name: lambda it=it: data.raw_vote(it, rng, "p", size) for name, it in both.items()}
        bulk = {
            name: lambda it=it: it.studies.update_many({}, {"$inc": {"n": 1}})
            for name, it in both.items()
        }
        for work, times in (
            ("Plain update", alternate(one, 20, dict.fromkeys(both, 50))),
            (f"update_many of {size:,}", alternate(bulk, 9)),
        ):
            yield Result(
                work, times["counted"], "ms", "without Truetally", times["bare"], "cost", 1.05
            )
