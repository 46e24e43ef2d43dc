"""What `status` and `doctor` say of rollups."""

import shlex
from collections.abc import Iterator, Sequence

from truetally.mongo.queries import Document
from truetally.projector.administration.problems import Problem
from truetally.projector.rollups.sources import obstacle
from truetally.store.rollups.records import Rollup, State
from truetally.store.store import DatabaseStore


def brief(rollup: Rollup) -> Document:
    """From its record alone. `rollup list` adds the sizes."""
    return {
        "name": rollup.name,
        "collection": rollup.collection,
        "state": rollup.state.value,
        "problem": rollup.problem,
        "built_at": rollup.built_at,
        "audit_outcome": rollup.audit["outcome"] if rollup.audit else None,
    }


def rollup_problems(
    store: DatabaseStore, rollups: Sequence[Rollup], has_projector: bool
) -> Iterator[Problem]:
    for rollup in rollups:
        name = shlex.quote(rollup.name)
        if cause := rollup.problem or obstacle(store.database, rollup.definition):
            yield Problem(
                f"The rollup {name} is answered live: {cause.rstrip('.')}.",
                f"Mend that, or run `truetally rollup drop {name}`.",
            )
        elif rollup.state is not State.FRESH and not has_projector:
            yield Problem(
                f"The rollup {name} is {rollup.state.value}, and nothing is building it.",
                f"Start `truetally run`, or run `truetally rollup audit {name}`.",
            )
