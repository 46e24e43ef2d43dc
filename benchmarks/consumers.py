"""Other ways to follow the stream. Most need images, and feed Truetally's classifier and rows.

Run as `python -m benchmarks.consumers KIND EVENTS`. It prints a line once it is listening, and
another when the rows are current.
"""

import gc
import itertools
import os
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import orjson

from truetally.core.classifier import Classifier, image_of
from truetally.core.deltas import Change, Deltas
from truetally.mongo.connection import connect
from truetally.mongo.driver import run_sync
from truetally.review import CATALOGUE
from truetally.store.rows import add_to_rows
from truetally.store.store import Store

_BATCH = 4_096


class Sink:
    """Commits once, after the last event, which is the cheapest that the fold can be."""

    def __init__(self, store: Store, expected: int) -> None:
        self._store = store
        self.expected = expected
        self._changes: list[Change] = []

    def add(self, before: Any, after: Any) -> None:
        self._changes.append(Change(0, image_of(CATALOGUE, before), image_of(CATALOGUE, after)))
        if len(self._changes) == self.expected:
            rows = Deltas(Classifier(CATALOGUE)).record(self._changes).stored()
            with self._store.client.start_session() as session:
                session.with_transaction(lambda it: run_sync(add_to_rows(self._store, it, rows)))
            print("done", flush=True)


def _ready() -> None:
    print("ready", flush=True)


def watch(store: Store, sink: Sink) -> None:
    images = {"full_document": "required", "full_document_before_change": "required"}
    with store.source.watch(batch_size=_BATCH, **images) as stream:  # type: ignore[arg-type]
        _ready()
        for event in stream:
            sink.add(event["fullDocumentBeforeChange"], event["fullDocument"])


def tally(store: Store, sink: Sink) -> None:
    """A plain loop that keeps one figure, the votes of each decision, and so leaves no rows."""
    images = {"full_document": "required", "full_document_before_change": "required"}
    sides = {"fullDocumentBeforeChange": -1, "fullDocument": 1}
    only_votes = {"$project": {f"{side}.screenings.decision": 1 for side in sides}}
    votes: Counter[str] = Counter()
    with store.source.watch([only_votes], batch_size=_BATCH, **images) as stream:  # type: ignore[arg-type]
        _ready()
        for event in itertools.islice(stream, sink.expected):
            for side, sign in sides.items():
                for vote in event[side]["screenings"]:
                    votes[vote["decision"]] += sign
    store.database.votes.update_one({}, {"$inc": votes}, upsert=True)
    print("done", flush=True)


def debezium(store: Store, sink: Sink) -> None:
    def add(event: Any) -> None:
        sink.add(orjson.loads(event["before"]), orjson.loads(event["after"]))

    images = {
        "capture.mode": "change_streams_update_full_with_pre_image",
        "capture.mode.full.update.type": "post_image",
    }
    _run_debezium(store.source, images, add)


def delivery(store: Store, sink: Sink) -> None:
    """Debezium only hands over the updates of `orders`, with its default capture mode."""
    delivered = itertools.count(1)

    def count(event: Any) -> None:
        if next(delivered) == sink.expected:
            print("done", flush=True)

    _run_debezium(store.database.orders, {}, count)


def _run_debezium(source: Any, capture: dict[str, str], on_update: Callable[[Any], None]) -> None:
    from pydbzengine import BasePythonChangeHandler, DebeziumJsonEngine

    listening = threading.Event()

    class Handler(BasePythonChangeHandler):
        def handleJsonBatch(self, records: list[Any]) -> None:
            for record in records:
                event = orjson.loads(str(record.value()))
                if event.get("op") == "u":
                    on_update(event)
                elif event.get("op") == "c":
                    listening.set()

    def knock() -> None:
        while not listening.wait(0.5):
            source.database.knocks.insert_one({})
        _ready()

    name = source.database.name
    properties = {
        "name": "bench",
        "topic.prefix": "bench",
        "connector.class": "io.debezium.connector.mongodb.MongoDbConnector",
        "mongodb.connection.string": os.environ["TRUETALLY_URI"],
        "collection.include.list": f"{name}.{source.name},{name}.knocks",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        **capture,
        "snapshot.mode": "no_data",
        "poll.interval.ms": 5,
        "max.batch.size": _BATCH,
        "max.queue.size": 4 * _BATCH,
        "converter.schemas.enable": "false",
    }
    # It writes its log into the working directory.
    os.chdir(tempfile.gettempdir())
    threading.Thread(target=knock, daemon=True).start()
    DebeziumJsonEngine(properties=properties, handler=Handler()).run()


if __name__ == "__main__":
    # As the `truetally` command does.
    gc.set_threshold(50_000, 20, 20)
    own = Store(connect(os.environ["TRUETALLY_URI"]), CATALOGUE)
    kinds = {"watch": watch, "tally": tally, "debezium": debezium, "delivery": delivery}
    kinds[sys.argv[1]](own, Sink(own, int(sys.argv[2])))
