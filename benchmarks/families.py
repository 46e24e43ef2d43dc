"""Every family and command, on a small project and on one with many members and stages."""

import itertools
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial

from benchmarks import data
from benchmarks.harness import Bench, Result, alternate, require_equal, seconds
from truetally.core import Command
from truetally.hook import Hook
from truetally.reader import Reader
from truetally.review import CATALOGUE, commands

_SMALL = "the small project"
_SCOPES = {"M": "m1", "S": "s1", "Q": "q1", "V": "1", "X": "x1"}


def _steps(name: str, number: int) -> dict[str, Callable[[], Command]]:
    """One study's life, then each change of settings. Each step leaves the next one valid."""
    key, later = f"{name}-new-{number}", datetime.now(UTC) + timedelta(hours=1)
    seat, other = (name, key, "m1", "s1"), (name, key, "m2", "s1")
    answers = [commands.Answer("q1", "yes")]
    return {
        "create study": partial(commands.create_study, name, {"_id": key, "search_id": "x1"}),
        "submit vote": partial(commands.submit_vote, *seat, "include"),
        "correct vote": partial(commands.submit_vote, *seat, "exclude"),
        "reset vote": partial(commands.reset_vote, name, key, "m1"),
        "allocate reservation": partial(commands.allocate_reservation, *other, later),
        "release reservation": partial(commands.release_reservation, *other),
        "start session": partial(commands.start_session, *seat),
        "save session": partial(commands.save_session, *seat, answers),
        "change answer": partial(commands.change_answer, *seat, "q1", "no"),
        "suppress answer": partial(commands.suppress_answer, *seat, "q1"),
        "complete session": partial(commands.complete_session, *seat, answers),
        "complete reconciliation": partial(
            commands.complete_session, *other, answers, reconciliation=True
        ),
        "delete session": partial(commands.delete_session, *seat),
        "delete study": partial(commands.delete_study, name, key),
        "change thresholds": partial(commands.set_thresholds, name, min_votes=2 + number % 2),
        "change stage": partial(commands.change_stage, name, "s1", session_target=1 + number % 2),
        "change member": partial(commands.change_member, name, "m3", name=f"Reviewer {number}"),
        "change permissions": partial(
            commands.set_visibility, name, annotation=("members", "admins")[number % 2]
        ),
        "change question": partial(commands.change_question, name, "q2", f"Question {number}?"),
    }


def families_and_commands(bench: Bench) -> Iterator[Result]:
    size, rounds = bench.size(20_000), bench.size(60, least=3)
    with bench.database("families") as database, Reader(database, CATALOGUE) as reader:
        data.load(database, [data.project("small")], bench.size(1_000))
        data.load(database, [data.project("large", **data.LARGE)], size)
        hook, names = Hook(database, CATALOGUE), ("small", "large")
        with bench.projector(database):
            yield from _families(hook, reader, rounds)
            samples: dict[tuple[str, str], list[float]] = {}
            for number, name in itertools.product(range(rounds), names):
                for step, make in _steps(name, number).items():
                    samples.setdefault((step, name), []).append(
                        seconds(lambda make=make: hook.apply(make()))
                    )
        for step in _steps("small", 0):
            small, large = (1000 * sorted(samples[step, name])[rounds // 2] for name in names)
            yield Result(
                f"Large project: {step}",
                large,
                "ms",
                _SMALL,
                small,
                "cost",
                2 if "vote" in step else None,
            )


def _families(hook: Hook, reader: Reader, rounds: int) -> Iterator[Result]:
    turns = itertools.count()

    def vote_in_both() -> None:
        decision = ("include", "exclude")[next(turns) % 2]
        for name in ("small", "large"):
            hook.apply(commands.submit_vote(name, f"{name}-0", "m1", "s0", decision))

    def read(name: str, selection: str) -> None:
        require_equal(reader.query(name, selection, caller="u1").fallback_reason, None, selection)

    for family, pattern, _ in CATALOGUE.metrics.values():
        kind, *arguments = pattern.split(":")
        selection = f"{family.name}@{':'.join([kind, *map(_SCOPES.__getitem__, arguments)])}"
        reads = {name: partial(read, name, selection) for name in ("small", "large")}
        times = alternate(reads, rounds, before=vote_in_both)
        work = f"Large project: {family.name}@{kind}, just after a vote"
        yield Result(work, times["large"], "ms", _SMALL, times["small"], "cost", 2)
