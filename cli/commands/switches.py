import click

from truetally.cli.app import App, with_app
from truetally.cli.output import note, print_table, progress, say
from truetally.mongo.queries import Document
from truetally.projector import Admin


@click.command()
@click.argument("projects", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every project, future ones too.")
@with_app
def enable(app: App, projects: tuple[str, ...], everything: bool) -> int:
    """Backfill PROJECTS and serve them from stored counts. Returns when they are Fresh.

    With --all, Ctrl-C cancels the backfill, and running it again skips what is done.
    """
    if everything == bool(projects):
        raise click.UsageError("Name the projects, or pass --all.")
    admin = Admin(*app.parts)
    for project in projects:
        admin.controls(project)
    with progress("Backfilling", len(projects) or None) as advance:
        if everything:
            result = admin.enable_all(lambda state: advance(state["done"], state["total"]))
        else:
            result = {"projects": {}}
            for count, project in enumerate(projects, 1):
                enabled = admin.enable(project)
                result["projects"][project] = enabled["families"]
                result["switched_off"] = enabled["switched_off"]
                advance(count)
    outcomes = {name: _outcome(it) for name, it in result["projects"].items()}
    columns = ("result", "projects") if everything else ("project", "result")
    app.report(result, lambda: print_table(columns, outcomes.items()))
    for name in result["switched_off"]:
        note(
            f"An operator turned {name} off, and it stays off. To undo: truetally switch {name} on"
        )
    is_fresh = everything or all(outcome == "Fresh" for outcome in outcomes.values())
    return 0 if is_fresh and not result["switched_off"] else 1


def _outcome(families: Document | int) -> str | int:
    if isinstance(families, int):
        return families
    failed = {it["reason"] for it in families.values() if it["result"] == "Inconclusive"}
    return f"Not Fresh: {', '.join(sorted(failed))}" if failed else "Fresh"


@click.command()
@click.argument("projects", nargs=-1, required=True)
@with_app
def disable(app: App, projects: tuple[str, ...]) -> None:
    """Answer PROJECTS live from the next read on. Nothing is deleted."""
    admin = Admin(*app.parts)
    for project in projects:
        admin.controls(project)
    for project in projects:
        admin.disable(project)
    app.report({"disabled": projects}, lambda: say(f"Disabled: {', '.join(projects)}"))


@click.command()
@click.argument("name", required=False)
@click.argument("state", type=click.Choice(["on", "off"], case_sensitive=False), required=False)
@with_app
def switch(app: App, name: str | None, state: str | None) -> None:
    """Show the switches, or set one.

    \b
    serve, write                 the whole fleet
    serve:FAMILY, write:FAMILY   one family
    consumer:NAME                one named consumer
    all-projects                 the allowlist's wildcard
    shadow                       answer live, and compare with stored counts
    tracking                     a flag of the review catalogue
    """
    admin = Admin(*app.parts)
    if name and name != "show":
        if state is None:
            raise click.UsageError(f"Say on or off, as in: truetally switch {name} on")
        admin.set_switch(name, state == "on")
    table = admin.switches()
    shown = [(it, "on" if on else "off") for it, on in table.items() if not state or it == name]
    app.report({"switches": table}, lambda: print_table(("switch", "state"), shown))
