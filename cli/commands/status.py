import click

from truetally.cli.app import App, with_app
from truetally.cli.durations import duration
from truetally.cli.output import print_table, say
from truetally.core.lifecycle import Lifecycle
from truetally.mongo.queries import Document
from truetally.projector import Admin

_SHOWN = 30


@click.command()
@click.argument("projects", nargs=-1)
@click.option("--all", "everything", is_flag=True, help=f"List more than {_SHOWN} projects.")
@with_app
def status(app: App, projects: tuple[str, ...], everything: bool) -> None:
    """Show the lease holder, the lag, the oplog headroom and each project's lifecycle.

    With PROJECTS, show each of their families. --json always holds everything.
    """
    found = Admin(*app.parts).status(projects or None)

    def for_people() -> None:
        _print_summary(found)
        if projects:
            _print_families(found["projects"])
        elif found["projects"]:
            _print_projects(found["projects"], None if everything else _SHOWN)
        _print_operations(found["operations"])
        _print_problems(found["problems"])

    app.report(found, for_people)


def _print_summary(found: Document) -> None:
    waiting = " (no change is waiting)" if found["caught_up"] and found["lag_seconds"] else ""
    enabled = ", ".join(f"{count} {name}" for name, count in found["lifecycles"].items() if count)
    say(f"Lease holder      {found['lease_holder'] or 'none'}")
    say(f"Lag               {duration(found['lag_seconds'])}{waiting}")
    say(f"Oplog headroom    {duration(found['oplog_headroom_seconds'])}")
    say(f"Pending entries   {found['pending_entries']}")
    say(f"Enabled projects  {enabled or 'none'}")


def _print_projects(projects: list[Document], limit: int | None) -> None:
    order = list(Lifecycle)
    worst_first = sorted(projects, key=lambda it: (not it["enabled"], order.index(it["lifecycle"])))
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
    print_table(("project", "enabled", "lifecycle", "cause", "fences"), rows)
    if len(rows) < len(projects):
        say(f"... and {len(projects) - len(rows)} more. Pass --all to list them.")


def _print_families(projects: list[Document]) -> None:
    columns = ("lifecycle", "cause", "unclassified")
    for project in projects:
        rows = [(name, *map(it.get, columns)) for name, it in project["families"].items()]
        title = project["project"] + ("" if project["enabled"] else " (not enabled)")
        say()
        print_table(("family", *columns), rows, title)


def _print_operations(operations: list[Document]) -> None:
    if operations:
        columns = ("id", "project", "kind", "state", "abandoned")
        say()
        print_table(columns, [[it[name] for name in columns] for it in operations], "Operations")


def _print_problems(problems: list[Document]) -> None:
    if problems:
        say()
    for problem in problems:
        say(f"{problem['problem']} {problem['remedy']}")
        for line in problem.get("mongosh", ()):
            say(f"  {line}")
