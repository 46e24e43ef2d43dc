"""A row as a view reads it."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from truetally.core.errors import InvalidCatalogue
from truetally.core.keys import Key, decode_key, encode_key

_UNCHANGED_BY_STORAGE = frozenset({str, int, bool, type(None)})


class Row(Counter[Key]):
    """Finds a bucket by what the classifier gave as its key: `"paid"`, an id or a date too."""

    @classmethod
    def of(cls, buckets: Mapping[str, int]) -> Row:
        amounts: dict[Key, int] = {}
        for text, amount in sorted(buckets.items()):
            key = decode_key(text)
            amounts[key] = amounts.get(key, 0) + amount
        return cls(amounts)

    def __missing__(self, key: object) -> int:
        amount: int = self.get(key, 0)
        return amount

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None

    def get(self, key: Any, default: Any = None) -> Any:
        amount = super().get(key)
        if amount is None:
            amount = super().get(_as_stored(key if isinstance(key, tuple) else (key,)))
        if amount is None and not isinstance(key, tuple) and key in self._first_parts:
            raise InvalidCatalogue(
                f"A view asks a row for {key!r:.80}, which only starts the key of a bucket. "
                "Give the whole key, or sum over the row's items()."
            )
        return default if amount is None else amount

    @cached_property
    def _first_parts(self) -> set[object]:
        return {key[0] for key in self if isinstance(key, tuple) and len(key) > 1}


def _as_stored(key: Key) -> Key:
    if _UNCHANGED_BY_STORAGE.issuperset(map(type, key)):
        return key
    return decode_key(encode_key(key))
