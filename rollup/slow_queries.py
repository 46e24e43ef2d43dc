"""The aggregations and counts in a MongoDB log, or in the profiler's documents."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from truetally.core.errors import InvalidPipeline, UnreadableFile, UnsupportedPipeline
from truetally.rollup import literals, pipelines
from truetally.rollup.matching import Mismatch, try_shape
from truetally.rollup.pipelines import Document, Pipeline
from truetally.rollup.text import counting

MAX_LINE = 16 << 20
OWN_NAME = "truetally"

_MALFORMED = (AttributeError, KeyError, OverflowError, TypeError, ValueError)


class SlowQuery(NamedTuple):
    database: str
    collection: str
    pipeline: Pipeline
    milliseconds: int
    is_continuation: bool  # a later batch of a call that has its own entry
    options: tuple[str, ...]  # those that change the answer, which rollups do not take


class Omission(StrEnum):
    TRUNCATED = "truncated"
    UNREADABLE = "unreadable"
    FROM_MONGOS = "from_mongos"
    OTHER_DATABASE = "other_database"


class SlowQueries:
    """Reads entries one at a time, and counts those that it has to leave out."""

    def __init__(self, database: str | None) -> None:
        self._database = database
        self.left_out: Counter[Omission] = Counter()

    def in_profile(self, entries: Iterable[Document]) -> Iterator[SlowQuery]:
        for entry in entries:
            try:
                query = self._query(entry)
            except UnsupportedPipeline:
                continue  # It writes, or is a change stream.
            except (InvalidPipeline, *_MALFORMED):
                self.left_out[Omission.UNREADABLE] += 1
            else:
                if query:
                    yield query

    def in_log(self, lines: Iterable[str]) -> Iterator[SlowQuery]:
        """An export of the profiler's collection, one document a line, is read too."""
        return self.in_profile(self._entries(lines))

    def _entries(self, lines: Iterable[str]) -> Iterator[Document]:
        is_log = False
        for number, line in enumerate(lines, 1):
            if len(line) > MAX_LINE:
                raise UnreadableFile(
                    f"Line {number} is over {MAX_LINE >> 20} MiB. Give a log as mongod writes it."
                )
            # syslog and container logs put their own words before each entry.
            start = line.find("{")
            if start < 0 or not ('"msg"' in line or '"millis"' in line):
                continue
            is_log = True
            if not any(it in line for it in ('"aggregate"', '"count"', '"$truncated"')):
                continue
            try:
                entry = json.loads(line[start:], object_hook=literals.from_extended_json)
            except ValueError, RecursionError:
                self.left_out[Omission.UNREADABLE] += 1
                continue
            if "millis" in entry:
                yield entry
            elif entry.get("msg") == "Slow query":
                attributes = entry.get("attr")
                yield {**attributes, **entry} if isinstance(attributes, dict) else entry
        if not is_log:
            raise UnreadableFile(
                "No line of it is an entry of a MongoDB log. Give the log as mongod or mongos "
                "writes it, with one JSON document on each line."
            )

    def _query(self, entry: Document) -> SlowQuery | None:
        field = "originatingCommand" if "originatingCommand" in entry else "command"
        command = entry.get(field) or {}
        database, _, collection = entry["ns"].partition(".")
        kind = next((it for it in ("aggregate", "count", "$truncated") if it in command), None)
        if kind == "$truncated" and command[kind].startswith(("{ aggregate:", "{ count:")):
            self.left_out[Omission.TRUNCATED] += 1
        if kind not in ("aggregate", "count") or not _is_wanted(entry, database, collection):
            return None
        if self._database not in (None, database):
            self.left_out[Omission.OTHER_DATABASE] += 1
        elif field in entry.get("truncated", ()):
            self.left_out[Omission.TRUNCATED] += 1
        elif command.get("fromMongos") or command.get("fromRouter"):
            self.left_out[Omission.FROM_MONGOS] += 1
        else:
            pipeline = command["pipeline"] if kind == "aggregate" else _as_pipeline(command)
            if _is_from_a_tool(command, pipeline):
                return None
            milliseconds = int(entry["millis" if "millis" in entry else "durationMillis"])
            return SlowQuery(
                database,
                collection,
                pipeline,
                milliseconds,
                field != "command",
                tuple(option for option in ("collation", "let") if command.get(option)),
            )
        return None


def _is_wanted(entry: Document, database: str, collection: str) -> bool:
    """An application's query of its own data, which did not fail by its own fault."""
    is_internal = database in ("admin", "config", "local") or entry.get("appName") == OWN_NAME
    has_failed = entry.get("ok") == 0 and entry.get("errName") != "MaxTimeMSExpired"
    return not (is_internal or has_failed or collection.startswith(("$cmd", "system.", OWN_NAME)))


def _is_from_a_tool(command: Document, pipeline: Pipeline) -> bool:
    """It looks at the collection as Compass does, or is Truetally's on an application's client."""
    encoded = pipelines.encode(pipeline)
    if pipeline and next(iter(pipeline[0])) in ("$collStats", "$indexStats", "$sample"):
        return True
    # Of its reads at a snapshot, only the callers' pipelines that ran live are of interest.
    is_at_a_snapshot = "atClusterTime" in command.get("readConcern", ())
    return is_at_a_snapshot and (
        OWN_NAME.encode() in encoded or isinstance(try_shape(encoded), Mismatch)
    )


def _as_pipeline(count: Document) -> Pipeline:
    match, group = counting(count.get("query") or {})
    return [match, *({f"${it}": count[it]} for it in ("skip", "limit") if count.get(it)), group]
