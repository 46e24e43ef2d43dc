"""The `truetally` command. A command's module is imported only when it is used."""

import gc
import os
import sys
from contextlib import suppress
from importlib import import_module

import click

# name: (its module in `cli.commands`, its summary)
COMMANDS = {
    "demo": ("demo", "Run everything on a local MongoDB, with a sample shop and review."),
    "local": ("local", "Start or stop a local replica set."),
    "rollup": ("rollup", "Create, list, audit or drop rollups."),
    "aggregate": ("aggregate", "Answer an aggregation pipeline, from a rollup if one serves it."),
    "explain": ("aggregate", "Say which rollup serves a pipeline, or why none does."),
    "suggest": ("suggest", "Find the slow queries that rollups could serve."),
    "init": ("setup", "Create the collections and indexes."),
    "doctor": ("doctor", "Check the server, the privileges and the set-up."),
    "uninstall": ("setup", "Remove what init created."),
    "catalogue": ("catalogue", "Show the metrics and their scopes."),
    "run": ("run", "Run the projector."),
    "serve": ("serve", "Run the HTTP sidecar and its dashboard."),
    "link": ("link", "Print a dashboard address that signs its holder in."),
    "enable": ("switches", "Backfill tenants and serve them from stored counts."),
    "disable": ("switches", "Stop keeping and serving stored counts for tenants."),
    "switch": ("switches", "Show or set the switches."),
    "query": ("query", "Read statistics."),
    "ledger": ("ledger", "Show why a tenant's counts changed."),
    "import": ("imports", "Import a file as one new search."),
    "purge": ("operations", "Remove all that is kept about a deleted tenant."),
    "fence": ("operations", "Open or release a fence for another program."),
    "operations": ("operations", "List, resume or abort fenced operations."),
    "checkpoint": ("history", "Record a tenant's statistics in its history."),
    "history": ("history", "Read a tenant's history."),
    "export": ("history", "Write current or past statistics as CSV or JSON."),
    "audit": ("repair", "Compare stored counts with a recount, and repair them."),
    "rebuild": ("repair", "Recount tenants."),
    "status": ("status", "Show the lease holder, the lag and each tenant's lifecycle."),
    "token": ("token", "Show, verify, set or reset the stream position."),
}


def _review_commands() -> dict[str, tuple[str, str]]:
    from truetally.review.cli import COMMANDS

    return COMMANDS


def _uses_review() -> bool:
    """For the list of commands, where only the environment can have named a catalogue."""
    if not (names := os.environ.get("TRUETALLY_CATALOGUE", "").split()):
        return True
    from truetally.cli.app import load_catalogue
    from truetally.core.errors import TruetallyError
    from truetally.review.recovery import has_review_operations

    try:
        return any(has_review_operations(load_catalogue(name)) for name in names)
    except TruetallyError:
        return False


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS, *(_review_commands() if _uses_review() else ())]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # `--catalogue` follows the name, so a review command checks the catalogue itself.
        if cmd_name in COMMANDS:
            module = import_module(f"truetally.cli.commands.{COMMANDS[cmd_name][0]}")
        elif cmd_name in _review_commands():
            module = import_module(f"truetally.review.cli.{_review_commands()[cmd_name][0]}")
        else:
            return None
        found = (it for it in vars(module).values() if isinstance(it, click.Command))
        return next(command for command in found if command.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = {"Commands": COMMANDS}
        if _uses_review():
            sections["Commands of the review catalogue"] = _review_commands()
        for title, commands in sections.items():
            with formatter.section(title):
                formatter.write_dl([(name, summary) for name, (_, summary) in commands.items()])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="truetally")
def main() -> None:
    """Exact, always-current statistics for MongoDB applications.

    Commands use the database named by --uri or TRUETALLY_URI, and otherwise a local one.
    """


def run() -> None:
    """The program's entry point."""
    # Imports, folds and recounts make many small objects and few cycles.
    gc.set_threshold(50_000, 20, 20)
    try:
        main()
    except SystemExit as ending:
        # Commands close all that they open. PyMongo's exit handler would still wait half a
        # second for its monitors to wake.
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        if isinstance(ending.code, int):
            os._exit(ending.code)
        raise
