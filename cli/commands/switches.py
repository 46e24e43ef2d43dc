import click

from truetally.cli.app import App, with_app
from truetally.cli.output import note, note_problems, print_table, progress, say
from truetally.mongo.queries import Document
from truetally.projector import Admin


@click.command()
@click.argument("tenants", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every tenant, future ones too.")
@with_app
def enable(app: App, tenants: tuple[str, ...], everything: bool) -> int:
    """Backfill TENANTS and serve them from stored counts. Exits 1 unless they are Fresh.

    With --all, Ctrl-C cancels the backfill, and running it again skips what is done.
    """
    if everything == bool(tenants):
        raise click.UsageError("Name the tenants, or pass --all.")
    admin, noun = Admin(*app.parts), app.catalogue.tenant.noun
    with progress("Backfilling", len(tenants) or None) as advance:

        def on_progress(state: Document) -> None:
            advance(state["done"], state["total"])

        result = (
            admin.enable_all(on_progress) if everything else admin.enable_each(tenants, on_progress)
        )
    app.report(result, lambda: (_print_totals if everything else _print_each)(result, noun))
    for text in result["notes"]:
        note(text)
    note_problems(result["problems"])
    for name in result["switched_off"]:
        note(
            f"An operator turned {name} off, and it stays off. To undo: truetally switch {name} on"
        )
    return int(bool(result["problems"] or result["switched_off"]))


def _print_totals(result: Document, noun: str) -> None:
    print_table(("result", f"{noun}s"), result["projects"].items())
    if owed := result["checkpoints_owed"]:
        say(f"A running projector takes the first checkpoints of {owed:,} {noun}s.")


def _print_each(result: Document, noun: str) -> None:
    outcomes = [
        (tenant, _outcome(families, result["lifecycles"].get(tenant, "Deleted")))
        for tenant, families in result["projects"].items()
    ]
    print_table((noun, "result"), outcomes)


def _outcome(families: Document, lifecycle: str) -> str:
    failed = {it["reason"] for it in families.values() if it["result"] == "Inconclusive"}
    if failed or lifecycle != "Fresh":
        return f"Not Fresh: {', '.join(sorted(failed)) or lifecycle}"
    return "Fresh"


@click.command()
@click.argument("tenants", nargs=-1, required=True)
@with_app
def disable(app: App, tenants: tuple[str, ...]) -> None:
    """Answer TENANTS live from the next read on. Nothing is deleted."""
    admin = Admin(*app.parts)
    for tenant in tenants:
        admin.controls(tenant)
    for tenant in tenants:
        admin.disable(tenant)
    app.report({"disabled": tenants}, lambda: say(f"Disabled: {', '.join(tenants)}"))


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
    FLAG                         a flag that the catalogue declares
    """
    admin = Admin(*app.parts)
    if name and name != "show":
        if state is None:
            raise click.UsageError(f"Say on or off, as in: truetally switch {name} on")
        admin.set_switch(name, state == "on")
    table = admin.switches()
    shown = [(it, "on" if on else "off") for it, on in table.items() if not state or it == name]
    app.report({"switches": table}, lambda: print_table(("switch", "state"), shown))
