import sys
from pathlib import Path

import click

from truetally.cli.app import App, with_app
from truetally.cli.blocks import print_bundle
from truetally.cli.output import note, print_table, progress, say
from truetally.core.errors import InvalidCommand
from truetally.reader import SYSTEM, Bundle, HistoryPage, Reader
from truetally.reader.export import Format

_selections = click.argument("selections", nargs=-1, metavar="[METRIC@SCOPE]...")
_subject = click.option(
    "--as", "subject", metavar="SUBJECT", help="Apply this person's permissions."
)


@click.command()
@click.argument("tenant")
@with_app
def checkpoint(app: App, tenant: str) -> None:
    """Record the statistics of TENANT in its history. With no change since, it adds nothing."""
    from truetally.projector import Admin

    admin = Admin(*app.parts)
    with progress("Taking a checkpoint"):
        taken = admin.run_job("checkpoint", admin.controls(tenant).tenant)
    opening = "Took checkpoint" if taken["created"] else "Nothing has changed since checkpoint"
    app.report(taken, lambda: say(f"{opening} {taken['checkpoint_id']} of {taken['observed_at']}."))


@click.command()
@click.argument("tenant")
@_selections
@click.option("--checkpoint", "checkpoint_id", metavar="ID", help="Read this checkpoint alone.")
@click.option("--limit", type=click.IntRange(min=1), default=20, help="Checkpoints on the page.")
@click.option("--cursor", help="Continue where an earlier page ended.")
@_subject
@with_app
def history(
    app: App,
    tenant: str,
    selections: tuple[str, ...],
    checkpoint_id: str | None,
    limit: int,
    cursor: str | None,
    subject: str | None,
) -> None:
    """List the checkpoints of TENANT, newest first, with the values of any selections."""
    caller = SYSTEM if subject is None else subject
    with Reader(*app.parts) as reader:
        if checkpoint_id is not None:
            bundle = reader.checkpoint(tenant, checkpoint_id, selections, caller=caller)
            app.report(bundle.to_json(), lambda: print_bundle(bundle))
            return
        page = reader.history(tenant, selections, caller=caller, limit=limit, cursor=cursor)
    app.report(page.to_json(), lambda: _print_page(page, with_values=bool(selections)))


def _print_page(page: HistoryPage, with_values: bool) -> None:
    if not page.items:
        say("No checkpoints. `truetally checkpoint TENANT` takes one.")
        return
    rows = []
    for item in page.items:
        if with_values and isinstance(item, Bundle):
            say(f"Checkpoint {item.checkpoint_id} of {item.observed_at}")
            print_bundle(item)
            say()
        state = item.trigger if isinstance(item, Bundle) else f"unavailable: {item.reason}"
        rows.append((item.checkpoint_id, item.observed_at[:19].replace("T", " "), state))
    print_table(("checkpoint", "observed (UTC)", "trigger"), rows)
    for first, last in page.gaps:
        say(f"No checkpoint on {first}." if first == last else f"No checkpoint {first} to {last}.")
    if page.next_cursor:
        say(f"For older ones, add --cursor {page.next_cursor}")


@click.command()
@click.argument("tenant")
@_selections
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "json"], case_sensitive=False),
    help="Default: json with --json or a .json output, otherwise csv.",
)
@click.option("--checkpoint", "checkpoint_id", metavar="ID", help="Export this checkpoint.")
@click.option("--history", "whole_history", is_flag=True, help="Export every checkpoint.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A new file to write, in place of stdout.",
)
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
@_subject
@with_app
def export(
    app: App,
    tenant: str,
    selections: tuple[str, ...],
    form: Format | None,
    checkpoint_id: str | None,
    whole_history: bool,
    output: Path | None,
    force: bool,
    subject: str | None,
) -> None:
    """Write the statistics of TENANT, by default every scope as it is now."""
    if checkpoint_id is not None and whole_history:
        raise click.UsageError("Give either --checkpoint or --history.")
    if form == "csv" and app.as_json and output is None:
        raise click.UsageError("--json keeps stdout for JSON. Add --output, or drop one option.")
    is_json = output.suffix.lower() == ".json" if output else app.as_json
    with Reader(*app.parts) as reader:
        content = reader.export(
            tenant,
            caller=SYSTEM if subject is None else subject,
            format=form or ("json" if is_json else "csv"),
            selections=selections,
            checkpoint_id=checkpoint_id,
            history=whole_history,
        )
    if output:
        _save(output, content, force)
        written = {"output": str(output), "bytes": len(content)}
        app.report(written, lambda: note(f"Wrote {output} ({len(content):,} bytes)."))
    elif sys.stdout.isatty():
        for line in content.decode().splitlines():
            say(line)
    else:
        click.echo(content, nl=False)


def _save(output: Path, content: bytes, force: bool) -> None:
    try:
        with output.open("wb" if force else "xb") as file:
            file.write(content)
    except FileExistsError:
        raise InvalidCommand(f"{output} exists. Choose another name, or add --force.") from None
    except OSError as error:
        raise InvalidCommand(
            f"Cannot write {output} ({error.strerror}). Choose another place."
        ) from None
