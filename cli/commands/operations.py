from collections.abc import Iterator
from contextlib import contextmanager

import click

from truetally.cli.app import App, with_app
from truetally.cli.confirm import confirm
from truetally.cli.output import print_table, progress, say
from truetally.core.errors import InvalidCatalogue
from truetally.hook.operations import Operations
from truetally.mongo.queries import Document

operation_id_option = click.option(
    "--operation-id", "--id", metavar="ID", help="Giving the same id again resumes the operation."
)


@contextmanager
def working(app: App, description: str) -> Iterator[Operations]:
    """With a bar that follows the operation's batches."""
    with progress(description) as advance:
        yield Operations(*app.parts, on_progress=lambda it: advance(it["documents"], it["planned"]))


def is_review(app: App) -> bool:
    from truetally.review.recovery import has_review_operations

    return has_review_operations(app.catalogue)


def require_review(app: App, command: str) -> None:
    app.catalogue.require_writable()
    if not is_review(app):
        raise InvalidCatalogue(
            f"`{command}` belongs to the systematic-review catalogue, and this is "
            f"{app.catalogue.name!r}. Use truetally.hook.operations.Operations, or a fence."
        )


@click.command()
@click.argument("tenant")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@with_app
def purge(app: App, tenant: str, yes: bool) -> None:
    """Remove a deleted TENANT's statistics, ledger and history for good. Its documents stay."""
    if not yes:
        confirm(f"Remove the statistics, ledger and history of {tenant} for good?")
    with working(app, "Purging") as library:
        done = library.purge(tenant)
    app.report(done, lambda: say(f"Purged {tenant}."))


@click.group()
def fence() -> None:
    """Open or release a fence for another program."""


@fence.command("open")
@click.argument("tenant")
@click.option("--family", "families", multiple=True, help="Only this family. Can be repeated.")
@click.option("--seconds", type=float, help="When it counts as abandoned. Default: an hour.")
@operation_id_option
@with_app
def open_fence(
    app: App,
    tenant: str,
    families: tuple[str, ...],
    seconds: float | None,
    operation_id: str | None,
) -> None:
    """Answer TENANT live until the fence is released. Prints the fence's id."""
    opened = Operations(*app.parts).open_fence(
        tenant, families=families or None, seconds=seconds, operation_id=operation_id
    )
    app.report(opened, lambda: say(opened["id"]))


@fence.command("release")
@click.argument("tenant")
@click.argument("operation_id", metavar="FENCE")
@with_app
def release_fence(app: App, tenant: str, operation_id: str) -> None:
    """Release FENCE, and recount TENANT."""
    _report_end(app, Operations(*app.parts).release_fence(tenant, operation_id))


@click.group()
def operations() -> None:
    """List, resume or abort fenced operations."""


@operations.command("list")
@click.argument("tenant", required=False)
@click.option("--unfinished", is_flag=True, help="Leave out the finished ones.")
@with_app
def list_operations(app: App, tenant: str | None, unfinished: bool) -> None:
    """Show the unfinished operations, then the latest finished ones."""
    found = Operations(*app.parts).list_operations(tenant, unfinished)
    columns = ("id", "tenant", "kind", "state", "documents", "started", "error")
    rows = [
        (
            *(it[name] for name in ("id", "project", "kind")),
            it["state"] + (" (abandoned)" if it["abandoned"] else ""),
            it["documents"],
            it["created_at"][:19],
            it["error"] and it["error"]["error"],
        )
        for it in found
    ]
    app.report(
        {"operations": found}, lambda: print_table(columns, rows) if rows else say("No operations.")
    )


@operations.command()
@click.argument("operation_id", metavar="OPERATION")
@with_app
def resume(app: App, operation_id: str) -> None:
    """Finish OPERATION. One that had not read all of its file is rolled back."""
    with working(app, "Resuming") as library:
        ended = library.resume(operation_id)
    _report_end(app, ended)


@operations.command()
@click.argument("operation_id", metavar="OPERATION")
@with_app
def abort(app: App, operation_id: str) -> None:
    """Stop OPERATION and release its fence. An import that was sealed is revealed."""
    with working(app, "Aborting") as library:
        ended = library.abort(operation_id)
    _report_end(app, ended)


def _report_end(app: App, ended: Document) -> None:
    if ended["kind"] == "fence":
        from truetally.projector import Admin

        with progress("Recounting"):
            Admin(*app.parts).run_job("backfill", ended["project"])
    detail = f" {ended['error']['message']}" if ended["error"] else ""
    app.report(
        ended, lambda: say(f"The {ended['kind']} {ended['id']} is {ended['state']}.{detail}")
    )
