"""Spells a platform's ids as text. MongoDB has no expression for that with legacy UUIDs."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from bson import Binary

from truetally.core import StatisticsUnavailable, Tenant, Unclassified

_IN_ENTRIES = ("member_id", "stage_id", "question_id")
_IN_SETTINGS = frozenset({"_id", "id", "investigator_id", "questions", "system_questions"})


class Ids:
    def __init__(self, kind: Tenant) -> None:
        self._kind = kind
        self._spell_binary = lru_cache(maxsize=1 << 14)(partial(_spell_binary, kind))

    def in_study(self, footprint: dict[str, Any]) -> dict[str, Any]:
        return {
            name: list(map(self._in_entry, value)) if type(value) is list else self._spell(value)
            for name, value in footprint.items()
        }

    def in_project(self, document: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._in_setting(name, value) for name, value in document.items()}

    def in_part(self, value: object) -> object:
        """The server tells an id from its own spelling, so text that is one spoils a breakdown."""
        if type(value) is str and self._is_a_spelling(value):
            raise Unclassified("an id")
        return self._spell(value)

    def _is_a_spelling(self, text: str) -> bool:
        try:
            self._kind.value(text)
        except StatisticsUnavailable:
            return False
        return True

    def _in_entry(self, entry: Any) -> Any:
        if type(entry) is not dict:
            return entry
        spelled = entry.copy()
        for name in _IN_ENTRIES:
            if name in entry:
                spelled[name] = self._spell(entry[name])
        return spelled

    def _in_setting(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._in_setting(name, item) for item in value]
        if isinstance(value, Mapping):
            return self.in_project(value)
        return self._spell(value) if name in _IN_SETTINGS else value

    def _spell(self, value: object) -> object:
        """A value of another type stays as it is, for its reader to refuse."""
        if type(value) is Binary:
            return self._spell_binary(value[:], value.subtype) or value
        return self._kind.of(value) or value


def _spell_binary(kind: Tenant, data: bytes, subtype: int) -> str | None:
    return kind.of(Binary(data, subtype))
