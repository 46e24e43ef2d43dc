import gzip
import io
import json
import re
import shlex
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, count

import click

from truetally.cli.app import App, with_app
from truetally.cli.durations import duration
from truetally.cli.output import note, progress, say
from truetally.cli.pipelines import extended_json, source_database
from truetally.core.errors import UnreadableFile, UnsupportedServer
from truetally.mongo.queries import Document
from truetally.reader import Reader
from truetally.rollup.slow_queries import MAX_LINE, Omission, SlowQueries, SlowQuery
from truetally.rollup.suggestions import QueryShape, advise, gather
from truetally.rollup.text import format_pipeline

_OMISSIONS = {
    Omission.TRUNCATED: "MongoDB cut them short. Raise maxLogSizeKB, and read the log",
    Omission.UNREADABLE: "they are damaged or redacted",
    Omission.FROM_MONGOS: "they are a shard's part of a query. Read the log of mongos",
    Omission.OTHER_DATABASE: "they ran in other databases than the URI's",
}


@click.command()
@click.argument(
    "logs", nargs=-1, metavar="[LOG]...", type=click.Path(True, dir_okay=False, allow_dash=True)
)
@click.option("--limit", type=click.IntRange(1), default=10, help="Show this many. Default: 10.")
@with_app
def suggest(app: App, logs: Sequence[str], limit: int) -> None:
    """Show the slowest query shapes, and the command that makes a rollup for each.

    It reads the profiler's collection, or each LOG of mongod or mongos, which may be a .gz file
    or - for standard input. With logs and no URI, it needs no server.
    """
    has_database = not logs or click.get_current_context().params["uri"]
    queries = SlowQueries(app.database.name if has_database else None)
    with progress("Reading"):
        found = chain.from_iterable(_in_log(queries, path) for path in logs)
        shapes = gather(found if logs else queries.in_profile(_profile(app)))
    reader = None
    if has_database:
        reader = app.exits.enter_context(Reader(source_database(app), None, app.config))
    names = {rollup.name for rollup in reader.rollups()} if reader else set()
    shown = [_suggestion(shape, reader, names) for shape in shapes[:limit]]
    report = {"shapes": shown, "total_shapes": len(shapes), "left_out": dict(queries.left_out)}
    app.report(extended_json(report), lambda: _print(shown, len(shapes)))
    for omission, entries in queries.left_out.items():
        note(f"Entries left out: {entries:,}, because {_OMISSIONS[omission]}.")
    if not shapes and not logs:
        note(
            "To record slow queries, run db.setProfilingLevel(1, {slowms: 100}) in mongosh and "
            "use the application for a while. Or name the server's log: truetally suggest LOG"
        )


def _profile(app: App) -> Iterator[Document]:
    database = source_database(app)
    if database.command("hello").get("msg") == "isdbgrid":
        raise UnsupportedServer("mongos has no profiler. Name its log: truetally suggest LOG")
    with database["system.profile"].find({"op": {"$in": ["command", "getmore"]}}) as entries:
        yield from entries


def _in_log(queries: SlowQueries, path: str) -> Iterator[SlowQuery]:
    try:
        with gzip.open(path) if path.endswith(".gz") else click.open_file(path, "rb") as raw:
            file = io.BufferedReader(raw)  # type: ignore[type-var]
            encoding = json.detect_encoding(file.peek(4))
            # An entry with bytes that are no text is then counted as damaged.
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            yield from queries.in_log(iter(partial(text.readline, MAX_LINE + 1), ""))
    except UnreadableFile as error:
        raise UnreadableFile(f"{path}: {error}") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UnreadableFile(f"{path} cannot be read ({error}). Copy the log again.") from None


def _suggestion(shape: QueryShape, reader: Reader | None, taken_names: set[str]) -> Document:
    advice, existing = advise(shape), None
    if reader and advice.can_be_served:
        serving = [reader.explain(shape.collection, it)["rollup"] for it in shape.samples]
        existing = serving[-1] if all(serving) else None
    is_needed = advice.can_be_served and not existing
    return {
        "database": shape.database,
        "collection": shape.collection,
        "calls": shape.calls,
        "total_seconds": shape.milliseconds / 1000,
        "pipeline": shape.example,
        "can_be_served": advice.can_be_served,
        "reason": None if existing else advice.reason,
        "rollup": existing,
        "must_agree": list(advice.labels),
        "command": _command(shape, advice.by, taken_names) if is_needed else None,
    }


def _command(shape: QueryShape, by: Sequence[str], taken_names: set[str]) -> str:
    """For a POSIX shell. A name in use is avoided, since `create` would replace that rollup."""
    stem = re.sub(r"[^a-zA-Z0-9]+", "-", shape.collection)[:40].strip("-") or "rollup"
    name = next(it for n in count(1) if (it := f"{stem}-{n}") not in taken_names)
    taken_names.add(name)
    options = [f"--by={field}" for field in by] + ["--"] * shape.collection.startswith("-")
    create = ["truetally", "rollup", "create", *options, name, shape.collection, "-"]
    return f"{shlex.join(['printf', '%s', format_pipeline(shape.example)])} | {shlex.join(create)}"


def _print(shown: Sequence[Document], total: int) -> None:
    if not shown:
        say("Found no slow aggregation or count.")
    for place, it in enumerate(shown, 1):
        calls = f"{it['calls']:,} call{'s' * (it['calls'] != 1)}"
        total_time = duration(it["total_seconds"])
        say(f"{place}. {it['database']}.{it['collection']}: {total_time} in {calls}")
        if it["rollup"]:
            say(f"   The rollup {it['rollup']} serves it. Send it through Reader.aggregate.")
        elif it["command"]:
            only = f", for calls with these constants only. {it['reason']}" if it["reason"] else ":"
            say(f"   A rollup can serve it{only}")
            say(f"   {it['command']}")
            for name in it["must_agree"]:
                say(f"   That needs {name!r} to have one value in each group. If not, add a $sort.")
        else:
            say(f"   No rollup can serve it. {it['reason']}")
            say(f"   {format_pipeline(it['pipeline'])}")
        say()
    if total > len(shown):
        say(f"There are {total - len(shown):,} more. Raise --limit to see them.")
