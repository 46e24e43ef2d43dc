"""The state of the whole installation, from the database alone."""

import shlex
from collections.abc import Iterator, Sequence

from truetally.core.times import SECOND
from truetally.mongo.clients import refuse_strict_api
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.projector.administration import position
from truetally.projector.administration.fleet import count_lifecycles, tenant_statuses
from truetally.projector.administration.problems import (
    Problem,
    ownerless_documents,
    tenant_problems,
)
from truetally.projector.administration.rollups import brief, rollup_problems
from truetally.projector.administration.script import mongosh_line
from truetally.projector.administration.server import wall_clock
from truetally.store import lease, ledger, schema
from truetally.store.operations import list_operations
from truetally.store.rollups.records import read_rollups
from truetally.store.store import DatabaseStore, Store
from truetally.store.switches import read_switches


def read_status(store: DatabaseStore, names: Sequence[str] | None = None) -> Document:
    """`names` are tenants. Without a catalogue, it lacks the fields that concern one."""
    refuse_strict_api(store.client)
    leading = run_sync(lease.read_holder(store))
    holder = leading.name if leading else None
    found, place = position.probe_if_permitted(store), position.describe(store)
    lag, rollups = _lag(store, holder, found, place["age_seconds"]), run_sync(read_rollups(store))
    fields, problems = _of_a_catalogue(store, names) if isinstance(store, Store) else ({}, [])
    problems = [
        *_stream_problems(store, leading, found),
        *problems,
        *rollup_problems(store, rollups, leading is not None),
    ]
    return {
        "lease_holder": holder,
        "lag_seconds": lag,
        "caught_up": found.is_caught_up,
        "oplog_headroom_seconds": place["oplog_headroom_seconds"],
        "position": place,
        **fields,
        "rollups": list(map(brief, rollups)),
        "problems": [problem.public() for problem in problems],
    }


def _of_a_catalogue(store: Store, names: Sequence[str] | None) -> tuple[Document, list[Problem]]:
    tenants, ownerless = list(tenant_statuses(store, names)), ownerless_documents(store)
    operations = [
        it for it in unfinished_operations(store) if names is None or it["project"] in names
    ]
    fields = {
        "pending_entries": run_sync(ledger.count_pending(store)),
        "lifecycles": count_lifecycles(tenants),
        "projects": [tenant.public() for tenant in tenants],
        "ownerless": ownerless.public(),
        "operations": operations,
    }
    return fields, [
        *_setup_problems(store),
        *_switch_problems(store),
        *tenant_problems(store, tenants),
        *filter(None, [ownerless.problem]),
        *_operation_problems(operations),
    ]


def unfinished_operations(store: Store) -> list[Document]:
    return run_sync(list_operations(store, unfinished_only=True))


def _lag(
    store: DatabaseStore, holder: str | None, found: position.Probe, age: float | None
) -> float | None:
    """The age of the oldest unfolded change. It is zero only if a projector is seen at work."""
    if found.first_unfolded:
        return round(max(wall_clock(store) - found.first_unfolded // SECOND, 0.001), 3)
    if not found.is_caught_up or age is None:
        return None
    patience = store.config.health_seconds + store.config.heartbeat_seconds
    return 0.0 if holder and age < patience else age or None


def _setup_problems(store: Store) -> Iterator[Problem]:
    if commands := run_sync(schema.missing_setup(store)):
        yield Problem(
            f"The set-up lacks {', '.join(map(schema.describe_command, commands))}.",
            "Run `truetally init` as an administrator, or the same in mongosh.",
            mongosh=[mongosh_line(store.database.name, command) for command in commands],
        )


def _stream_problems(
    store: DatabaseStore, holder: lease.Holder | None, found: position.Probe
) -> Iterator[Problem]:
    if holder is None:
        yield Problem("No projector holds the lease.", "Start one with `truetally run`.")
    elif holder.is_daemon and isinstance(store, Store) and store.prefix not in holder.catalogues:
        yield Problem(
            f"The projector that holds the lease lacks the catalogue {store.catalogue.name!r}.",
            "Give `truetally run` every catalogue, by repeating --catalogue.",
        )
    if found.obstacle not in (None, "no-position"):
        command = "token reset" if isinstance(store, Store) else "rollup audit NAME"
        yield Problem(
            position.OBSTACLES.get(found.obstacle, found.obstacle),
            f"A projector recounts by itself. To do it now, run `truetally {command}`.",
        )


def _switch_problems(store: Store) -> Iterator[Problem]:
    for name, is_on in run_sync(read_switches(store)).values.items():
        if not is_on and name.partition(":")[0] in ("serve", "write"):
            yield Problem(f"The switch {name} is off.", f"Run `truetally switch {name} on`.")


def _operation_problems(operations: list[Document]) -> Iterator[Problem]:
    for operation in operations:
        if operation["abandoned"]:
            key = shlex.quote(operation["id"])
            yield Problem(
                f"The {operation['kind']} {key} is abandoned.",
                f"Run `truetally operations resume {key}`, or `abort`.",
            )
