"""The state of the whole installation, from the database alone."""

import shlex
from collections.abc import Iterator, Sequence

from truetally.core.times import SECOND
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.projector.administration import position
from truetally.projector.administration.fleet import count_lifecycles, tenant_states
from truetally.projector.administration.script import mongosh_line
from truetally.projector.administration.server import wall_clock
from truetally.store import lease, schema
from truetally.store.operations import list_operations
from truetally.store.store import Store
from truetally.store.switches import read_switches

PENDING = {"pending": {"$gte": ""}}


def read_status(store: Store, tenants: Sequence[str] | None = None) -> Document:
    leading = run_sync(lease.read_holder(store))
    holder = leading.name if leading else None
    found, place = position.probe_if_permitted(store), position.describe(store)
    lag = _lag(store, holder, found, place["age_seconds"])
    projects = list(tenant_states(store, tenants))
    operations = [
        it for it in unfinished_operations(store) if tenants is None or it["project"] in tenants
    ]
    return {
        "lease_holder": holder,
        "lag_seconds": lag,
        "caught_up": found.is_caught_up,
        "oplog_headroom_seconds": place["oplog_headroom_seconds"],
        "position": place,
        "pending_entries": store.ledger.count_documents(PENDING),
        "lifecycles": count_lifecycles(projects),
        "projects": projects,
        "operations": operations,
        "problems": [
            *_setup_problems(store),
            *_stream_problems(store, leading, found),
            *_switch_problems(store),
            *_project_problems(projects),
            *_operation_problems(operations),
        ],
    }


def unfinished_operations(store: Store) -> list[Document]:
    return run_sync(list_operations(store, unfinished_only=True))


def _lag(
    store: Store, holder: str | None, found: position.Probe, age: float | None
) -> float | None:
    """The age of the oldest unfolded change. It is zero only if a projector is seen at work."""
    if found.first_unfolded:
        return round(max(wall_clock(store) - found.first_unfolded // SECOND, 0.001), 3)
    if not found.is_caught_up or age is None:
        return None
    patience = store.config.health_seconds + store.config.heartbeat_seconds
    return 0.0 if holder and age < patience else age or None


def _problem(problem: str, remedy: str, **more: object) -> Document:
    return {"problem": problem, "remedy": remedy, **more}


def _setup_problems(store: Store) -> Iterator[Document]:
    if commands := run_sync(schema.missing_setup(store)):
        yield _problem(
            f"The set-up lacks {', '.join(map(schema.describe_command, commands))}.",
            "Run `truetally init` as an administrator, or the same in mongosh.",
            mongosh=[mongosh_line(store.database.name, command) for command in commands],
        )


def _stream_problems(
    store: Store, holder: lease.Holder | None, found: position.Probe
) -> Iterator[Document]:
    if holder is None:
        yield _problem("No projector holds the lease.", "Start one with `truetally run`.")
    elif holder.is_daemon and store.prefix not in holder.catalogues:
        yield _problem(
            f"The projector that holds the lease lacks the catalogue {store.catalogue.name!r}.",
            "Give `truetally run` every catalogue, by repeating --catalogue.",
        )
    if found.obstacle not in (None, "no-position"):
        yield _problem(
            position.OBSTACLES.get(found.obstacle, found.obstacle),
            "A projector recounts by itself. To do it now, run `truetally token reset`.",
        )


def _switch_problems(store: Store) -> Iterator[Document]:
    for name, is_on in run_sync(read_switches(store)).values.items():
        if not is_on and name.partition(":")[0] in ("serve", "write"):
            yield _problem(f"The switch {name} is off.", f"Run `truetally switch {name} on`.")


def _project_problems(projects: list[Document]) -> Iterator[Document]:
    remedies = {
        "unclassified": (
            "Documents that cannot be classified",
            "Correct them. `truetally query PROJECT METRIC@SCOPE --json` lists examples.",
        ),
        "invalid-settings": (
            "Settings that cannot be read",
            "Correct them. `truetally query PROJECT` names the fault.",
        ),
    }
    for cause, (problem, remedy) in remedies.items():
        if count := sum(project["cause"] == cause for project in projects):
            yield _problem(f"{problem} make {count} of the projects Incompatible.", remedy)


def _operation_problems(operations: list[Document]) -> Iterator[Document]:
    for operation in operations:
        if operation["abandoned"]:
            key = shlex.quote(operation["id"])
            yield _problem(
                f"The {operation['kind']} {key} is abandoned.",
                f"Run `truetally operations resume {key}`, or `abort`.",
            )
