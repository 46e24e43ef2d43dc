"""Finds a project's studies by the ids that a file gives, with flat memory and one scan."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import UUID

import bson
from bson import Binary
from bson.binary import OLD_UUID_SUBTYPE

from truetally.core.footprint import CODEC, plain_number
from truetally.core.keys import spell
from truetally.mongo.queries import Document

_IS_LIST_OF_OBJECTS = {
    "$allElementsTrue": {
        "$map": {"input": "$screenings", "in": {"$eq": [{"$type": "$$this"}, "object"]}}
    }
}
_IS_ABSENT = {"$eq": [{"$ifNull": ["$screenings", None]}, None]}
PROJECTION: Document = {
    "source_id": 1,
    "size": {"$bsonSize": "$$ROOT"},
    "takes_votes": {"$cond": [{"$isArray": "$screenings"}, _IS_LIST_OF_OBJECTS, _IS_ABSENT]},
}


class Indexed(NamedTuple):
    id: Any
    size: int
    takes_votes: bool


class StudyIndex:
    def __init__(self, studies: Iterable[Document]) -> None:
        """`studies` are projected with PROJECTION."""
        # An empty name is a private file that SQLite erases itself.
        self._db = sqlite3.connect("")
        self._db.executescript(
            """
            PRAGMA journal_mode = OFF;
            CREATE TABLE names (name, rank, id, size, takes_votes, PRIMARY KEY (name, rank, id))
                WITHOUT ROWID;
            CREATE TABLE used (id PRIMARY KEY, line) WITHOUT ROWID;
            """
        )
        rows = (
            (name, rank, _packed(study["_id"]), study["size"], study["takes_votes"])
            for study in studies
            for rank, name in _names(study)
        )
        self._db.executemany("INSERT OR IGNORE INTO names VALUES (?, ?, ?, ?, ?)", rows)

    def close(self) -> None:
        self._db.close()

    def find(self, text: str) -> list[Indexed]:
        """Up to two of the best matches: the text itself as `_id`, another `_id`, a `source_id`."""
        rows = self._db.execute(
            "SELECT rank, id, size, takes_votes FROM names "
            "WHERE (name = ? AND rank = 0) OR (name = ? AND rank > 0) ORDER BY rank LIMIT 2",
            (text, _normal(text)),
        ).fetchall()
        return [
            Indexed(bson.decode(key, CODEC)[""], size, bool(takes_votes))
            for rank, key, size, takes_votes in rows
            if rank == rows[0][0]
        ]

    def first_line(self, study: Indexed, line: int) -> int:
        """The first line that named this study."""
        key = _packed(study.id)
        self._db.execute("INSERT OR IGNORE INTO used VALUES (?, ?)", (key, line))
        return int(self._db.execute("SELECT line FROM used WHERE id = ?", (key,)).fetchone()[0])


def _packed(key: Any) -> bytes:
    return bson.encode({"": key}, codec_options=CODEC)


def _names(study: Document) -> Iterator[tuple[int, str]]:
    key = study["_id"]
    if isinstance(key, str):
        yield 0, key
    if isinstance(key, Binary) and key.subtype == OLD_UUID_SUBTYPE and len(key) == 16:
        # Python's and C#'s drivers order a legacy UUID's bytes differently.
        yield 1, UUID(bytes=bytes(key)).hex
        yield 1, UUID(bytes_le=bytes(key)).hex
    yield 1, _normal(spell(plain_number(key)))
    if study.get("source_id") is not None:
        yield 2, _normal(spell(plain_number(study["source_id"])))


def _normal(text: str) -> str:
    """UUIDs and ObjectIds in one spelling, whatever their case and punctuation."""
    if len(text) >= 32:
        with suppress(ValueError):
            return UUID(text).hex
    bare = text.removeprefix("ObjectId(").removesuffix(")").strip("'\"")
    return bare.lower() if bson.ObjectId.is_valid(bare) else text
