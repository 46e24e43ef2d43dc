"""Brings each study's rows together, in a temporary file so that memory stays flat."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter

from truetally.review.files.records import StudyRecord


def by_study(rows: Iterable[tuple[str, StudyRecord]]) -> Iterator[Iterator[StudyRecord]]:
    """Rows come with their study's id. Studies, and the rows of each, keep the file's order."""
    # An empty name is a private file that SQLite erases itself, even after a crash.
    # A reader may be advanced from one thread after another.
    with closing(sqlite3.connect("", check_same_thread=False)) as db:
        db.executescript("PRAGMA temp_store = FILE; CREATE TABLE parts (id, record)")
        db.executemany("INSERT INTO parts VALUES (?, ?)", ((k, pickle.dumps(v)) for k, v in rows))
        found = db.execute(
            "SELECT min(rowid) OVER (PARTITION BY id) AS first, record FROM parts "
            "ORDER BY first, rowid"
        )
        for _, group in groupby(found, itemgetter(0)):
            yield (pickle.loads(record) for _, record in group)
