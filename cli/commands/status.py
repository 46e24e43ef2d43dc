from collections.abc import Callable

import click

from truetally.cli.app import App, with_app
from truetally.cli.durations import duration
from truetally.cli.output import print_table, say
from truetally.core.catalogue import Catalogue
from truetally.core.lifecycle import Lifecycle
from truetally.mongo.queries import Document

_SHOWN = 30


@click.command()
@click.argument("tenants", nargs=-1)
@click.option("--all", "everything", is_flag=True, help=f"List more than {_SHOWN} tenants.")
@with_app
def status(app: App, tenants: tuple[str, ...], everything: bool) -> None:
    """Show the lease holder, the lag, the oplog headroom, and each tenant's and rollup's state.

    With TENANTS, show each of their families. --json always holds everything.
    """
    catalogues = [app.catalogue] if tenants else app.catalogues_in_use
    statuses = [admin.status(tenants or None) for admin in app.admins(catalogues)]
    found = _merged(catalogues, statuses) if statuses[1:] else statuses[0]

    def for_people() -> None:
        _print_summary(found)
        for catalogue, part in zip(catalogues, statuses, strict=False):
            if catalogues[1:]:
                say()
                _say("Catalogue", catalogue.name)
            noun = catalogue.tenant.noun
            _print_totals(part, noun)
            if tenants:
                _print_families(part["projects"])
            elif part["projects"]:
                _print_tenants(part["projects"], noun, None if everything else _SHOWN)
            _print_operations(part["operations"], noun)
        _print_rollups(found["rollups"])
        _print_problems(found["problems"])

    app.report(found, for_people)


def _merged(catalogues: list[Catalogue], statuses: list[Document]) -> Document:
    """The worst of each figure, every problem once, and each catalogue's own status."""

    def worst(name: str, choose: Callable[[list[float]], float]) -> float | None:
        values = [it[name] for it in statuses]
        return None if None in values else choose(values)

    problems = {it["problem"]: it for status in statuses for it in status["problems"]}
    return {
        "lease_holder": statuses[0]["lease_holder"],
        "lag_seconds": worst("lag_seconds", max),
        "caught_up": all(it["caught_up"] for it in statuses),
        "oplog_headroom_seconds": worst("oplog_headroom_seconds", min),
        "catalogues": {it.name: status for it, status in zip(catalogues, statuses, strict=True)},
        "rollups": statuses[0]["rollups"],
        "problems": list(problems.values()),
    }


def _say(label: str, value: object) -> None:
    say(f"{label:<17} {value}")


def _print_summary(found: Document) -> None:
    waiting = " (no change is waiting)" if found["caught_up"] and found["lag_seconds"] else ""
    _say("Lease holder", found["lease_holder"] or "none")
    _say("Lag", duration(found["lag_seconds"]) + waiting)
    _say("Oplog headroom", duration(found["oplog_headroom_seconds"]))


def _print_totals(found: Document, noun: str) -> None:
    enabled = ", ".join(f"{count} {name}" for name, count in found["lifecycles"].items() if count)
    _say("Pending entries", found["pending_entries"])
    _say(f"Enabled {noun}s", enabled or "none")
    ownerless = found["ownerless"]
    is_told_later = any(it["problem"] == ownerless["detail"] for it in found["problems"])
    if ownerless["documents"] != 0 and not is_told_later:
        _say("Not counted", ownerless["detail"])


def _print_tenants(tenants: list[Document], noun: str, limit: int | None) -> None:
    order = list(Lifecycle)
    worst_first = sorted(tenants, key=lambda it: (not it["enabled"], order.index(it["lifecycle"])))
    rows = [
        (
            it["project"],
            "yes" if it["enabled"] else "no",
            it["lifecycle"],
            it["cause"],
            it["fences"],
        )
        for it in worst_first[:limit]
    ]
    say()
    print_table((noun, "enabled", "lifecycle", "cause", "fences"), rows)
    if len(rows) < len(tenants):
        say(f"... and {len(tenants) - len(rows)} more. Pass --all to list them.")


def _print_families(tenants: list[Document]) -> None:
    columns = ("lifecycle", "cause", "unclassified")
    for tenant in tenants:
        rows = [(name, *map(it.get, columns)) for name, it in tenant["families"].items()]
        title = tenant["project"] + ("" if tenant["enabled"] else " (not enabled)")
        say()
        print_table(("family", *columns), rows, title)


def _print_operations(operations: list[Document], noun: str) -> None:
    if operations:
        fields = ("id", "project", "kind", "state", "abandoned")
        rows = [[it[name] for name in fields] for it in operations]
        say()
        print_table(("id", noun, *fields[2:]), rows, "Operations")


def _print_rollups(rollups: list[Document]) -> None:
    if rollups:
        rows = [(it["name"], it["collection"], it["state"], it["audit_outcome"]) for it in rollups]
        say()
        print_table(("rollup", "collection", "state", "last audit"), rows)


def _print_problems(problems: list[Document]) -> None:
    if problems:
        say()
    for problem in problems:
        say(f"{problem['problem']} {problem['remedy']}")
        for line in problem.get("mongosh", ()):
            say(f"  {line}")
