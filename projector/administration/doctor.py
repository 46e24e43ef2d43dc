"""Checks of the server and the set-up. Each finding comes with its remedy."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from pymongo.errors import OperationFailure

from truetally.core.errors import TruetallyError
from truetally.hook.operations.runner import Runner
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import explain, is_denied
from truetally.mongo.queries import Document, read_at
from truetally.projector.administration import roles, server_checks
from truetally.projector.administration.fleet import tenant_statuses
from truetally.projector.administration.problems import (
    Problem,
    ownerless_documents,
    tenant_problems,
)
from truetally.projector.administration.rollups import rollup_problems
from truetally.projector.administration.server import has_images, if_permitted
from truetally.projector.administration.verdicts import LISTED, Verdict, first_few, judge
from truetally.projector.rollups.sources import index_advice
from truetally.store import control, lease, schema
from truetally.store.rollups.records import read_rollups
from truetally.store.store import DatabaseStore, Store

_INIT = "Run `truetally init` as an administrator."
# After a finding in one of these, the other checks could only fail for the same reason.
_DECISIVE = ("topology", "client")
# Nothing is counted without these, so a refusal is a finding for anyone but a writer.
_ESSENTIAL = ("change stream", "snapshots")

Checks = dict[str, Callable[[], Verdict]]


class Check(NamedTuple):
    """`catalogue` is None for a check that concerns the whole database."""

    check: str
    result: str
    detail: str
    remedy: str | None
    catalogue: str | None


def examine(store: DatabaseStore, role: str) -> Iterator[Check]:
    hello = store.database.command("hello")
    catalogue = store.catalogue.name if isinstance(store, Store) else None
    groups: list[tuple[str | None, Checks]] = [
        (None, _of_the_server(store, hello)),
        (catalogue, {"privileges": partial(_privileges, store, role)}),
        (catalogue, _of_a_catalogue(store) if isinstance(store, Store) else {}),
        (None, {"rollups": partial(_rollups, store)}),
    ]
    for subject, checks in groups:
        for name, check in checks.items():
            verdict = _verdict(check, is_essential=name in _ESSENTIAL and role != "writer")
            yield Check(name, *verdict, subject)
            if name in _DECISIVE and verdict.result == "finding":
                return


def _of_the_server(store: DatabaseStore, hello: Document) -> Checks:
    return {
        "topology": partial(server_checks.topology, hello),
        "client": partial(server_checks.client, store),
        "version": partial(server_checks.version, store, hello),
        "change stream": partial(server_checks.change_stream, store),
        "cluster id": partial(server_checks.cluster_id, store),
        "oplog window": partial(server_checks.oplog_window, store),
        "snapshot window": partial(server_checks.snapshot_window, store),
    }


def _of_a_catalogue(store: Store) -> Checks:
    checks = {
        "set-up": _stamp,
        "indexes": _indexes,
        "snapshots": _snapshots,
        "pre-images": _images,
        "owners": _owners,
        "counts": _counts,
        "documents": _documents,
    }
    return {name: partial(check, store) for name, check in checks.items()}


def _verdict(check: Callable[[], Verdict], is_essential: bool) -> Verdict:
    try:
        return check()
    except TruetallyError as error:
        return Verdict("finding", *str(error).split(". ", 1))
    except OperationFailure as error:
        if not is_denied(error):
            raise
        if is_essential:
            return Verdict("finding", "The server refuses it", str(explain(error)))
        return Verdict("unknown", "This user may not ask", str(explain(error)))


def _privileges(store: DatabaseStore, role: str) -> Verdict:
    if role not in roles.roles_of(store):
        return Verdict(
            "finding", f"Rollups have no role {role}", "Name a catalogue, or another role."
        )
    status = store.client.admin.command("connectionStatus", showPrivileges=True)["authInfo"]
    if not status["authenticatedUsers"]:
        is_open = if_permitted(lambda: [run_sync(lease.read_holder(store))]) is not None
        detail = "Access control is off" if is_open else "No user is logged in"
        return judge(is_open, detail, "Put a user's credentials in the URI.")
    if "authenticatedUserPrivileges" not in status:
        return Verdict("unknown", "The server does not list this user's privileges")
    needed = [role]
    if role == "projector" and if_permitted(lambda: bool(run_sync(read_rollups(store)))):
        needed.append("rollups")
    held, is_sharded = status["authenticatedUserPrivileges"], run_sync(store.topology()).is_sharded
    optional = []
    for name in needed:
        lacking = roles.lacking(store, name, held, is_sharded)
        optional += [it.privilege for it in lacking if it.is_optional]
        if essential := [it.privilege for it in lacking if not it.is_optional]:
            return Verdict(
                "finding",
                f"Of the role {name}, this user lacks {first_few(essential)}",
                "Run the script from `truetally init --print` (on Atlas, add --atlas), and grant "
                f"{roles.role_name(store, name)}. For a user of another kind, pass --role.",
            )
    without = f". It can do without {first_few(optional)}" if optional else ""
    return Verdict("ok", f"This user has all that the role {role} needs{without}")


def _stamp(store: Store) -> Verdict:
    run_sync(schema.require_format(store))
    version = (run_sync(control.read_stamp(store)) or {}).get("version")
    detail = f"Format {version} of the catalogue {store.catalogue.name}"
    return judge(version == control.FORMAT_VERSION, detail, f"{_INIT} Reads are live until then.")


def _indexes(store: Store) -> Verdict:
    lacking = list(map(schema.describe_command, run_sync(schema.missing_setup(store))))
    detail = f"Missing: {first_few(lacking)}" if lacking else "Every collection and index exists"
    return judge(not lacking, detail, _INIT)


def _snapshots(store: Store) -> Verdict:
    run_sync(read_at(store.source, [{"$match": {"_id": None}}], run_sync(store.now())))
    return Verdict("ok", f"This user can read {store.source.name} at a cluster time")


def _images(store: Store) -> Verdict:
    if has_images(store):
        cost = "They tax its writers, and spare a recount after an outage past the snapshot window"
        return Verdict("ok", f"On for {store.source.name}. {cost}")
    return Verdict("ok", "Off. An outage past the snapshot window costs a recount")


def _owners(store: Store) -> Verdict:
    found = ownerless_documents(store)
    if found.problem:
        return _of_problems([found.problem], "")
    return Verdict("unknown" if found.documents is None else "ok", found.detail.rstrip("."))


def _counts(store: Store) -> Verdict:
    if run_sync(control.read_stamp(store)) is None:
        return Verdict("unknown", "Nothing is set up")
    enabled = [it for it in tenant_statuses(store) if it.enabled]
    is_well = f"Nothing keeps the {len(enabled):,} enabled {store.catalogue.tenant.noun}(s) live"
    return _of_problems(list(tenant_problems(store, enabled)), is_well)


def _documents(store: Store) -> Verdict:
    """What the catalogue's own operations have left in the application's documents."""
    findings = Runner(store).findings()
    faults = [it for it in findings if it.is_fault]
    detail = first_few([it.detail for it in faults or findings], ". ")
    remedy = " ".join(it.remedy for it in faults[:LISTED])
    return judge(not faults, detail or "Operations have left nothing behind", remedy)


def _rollups(store: DatabaseStore) -> Verdict:
    rollups = run_sync(read_rollups(store))
    has_projector = run_sync(lease.read_holder(store)) is not None
    if problems := list(rollup_problems(store, rollups, has_projector)):
        return _of_problems(problems, "")
    advice = [text for it in rollups for text in index_advice(store.database, it.definition)]
    detail = f"{len(rollups)} rollup(s)" + (", which an index would speed up" if advice else "")
    return Verdict("ok", detail, " ".join(dict.fromkeys(advice)) or None)


def _of_problems(problems: Sequence[Problem], otherwise: str) -> Verdict:
    detail = first_few([it.problem.rstrip(".") for it in problems], ". ")
    return judge(not problems, detail or otherwise, " ".join(it.remedy for it in problems[:LISTED]))
