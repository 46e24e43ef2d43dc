"""What a reader must remember about every study, kept in a temporary file so memory stays flat."""

import pickle
import sqlite3
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from truetally.review.files.faults import fault, quoted
from truetally.review.files.records import StudyRecord


class Scratch:
    def __init__(self) -> None:
        # An empty name is a private file that SQLite erases itself, even after a crash.
        # A reader may be advanced from one thread after another.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            """
            PRAGMA journal_mode = OFF;
            PRAGMA temp_store = FILE;
            PRAGMA cache_size = -4096;
            CREATE TABLE ids (id PRIMARY KEY, line) WITHOUT ROWID;
            CREATE TABLE parts (first_line, record);
            CREATE INDEX parts_by_study ON parts (first_line);
            """
        )

    def close(self) -> None:
        self._db.close()

    def refuse_repeat(self, key: str | bytes, line: int, column: str, shown: object) -> None:
        first = self._first_line(key, line)
        if first != line:
            problem = f"the study {quoted(shown)} is also on line {first}. Keep one of the two."
            raise fault(line, problem, column)

    def add_part(self, key: str, part: StudyRecord) -> None:
        row = self._first_line(key, part.line), pickle.dumps(part)
        self._db.execute("INSERT INTO parts VALUES (?, ?)", row)

    def parts_by_study(self) -> Iterator[Iterator[StudyRecord]]:
        """Studies in order of first appearance, each with its parts in the file's order."""
        rows = self._db.execute("SELECT first_line, record FROM parts ORDER BY first_line, rowid")
        for _, group in groupby(rows, itemgetter(0)):
            yield (pickle.loads(record) for _, record in group)

    def _first_line(self, key: str | bytes, line: int) -> int:
        if self._db.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, line)).rowcount:
            return line
        return int(self._db.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()[0])
