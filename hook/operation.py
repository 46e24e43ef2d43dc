"""What identifies a write across retries, and what it returns."""

from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import uuid4

import bson
from bson import CodecOptions
from bson.errors import InvalidDocument

from truetally.core.errors import InvalidCommand
from truetally.core.keys import digest

_MAX_ID_LENGTH = 512
_MAX_CLOCK_SKEW = timedelta(minutes=5)


@dataclass(frozen=True)
class Operation:
    """Keep it and pass it again to repeat a write safely.

    With `expected_revision`, the write is refused unless the document still has that revision.
    """

    id: str = field(default_factory=lambda: uuid4().hex)
    _: KW_ONLY
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    expected_revision: str | None = None
    reason: str | None = None
    actor: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not 0 < len(self.id) <= _MAX_ID_LENGTH:
            raise InvalidCommand(
                f"An operation id is a string of 1 to {_MAX_ID_LENGTH} characters."
            )
        if self.created_at.tzinfo is None:
            raise InvalidCommand("Give `created_at` a time zone, as in datetime.now(UTC).")
        if self.created_at > datetime.now(UTC) + _MAX_CLOCK_SKEW:
            raise InvalidCommand("`created_at` lies in the future. Use the time of creation.")


@dataclass(frozen=True)
class Receipt:
    """A revision is None where the document did not exist. A repeat equals the first receipt."""

    operation_id: str
    reason: str
    document_id: Any
    revision_before: str | None
    revision: str | None
    replayed: bool = field(default=False, compare=False)


def content_digest(content: Mapping[str, Any], codec: CodecOptions[Any]) -> str:
    """Ignores key order, set order and `created_at` fields. List order counts."""

    def canonical(value: Any) -> Any:
        if isinstance(value, Mapping):
            names = sorted(
                (it for it in value if str(it).rpartition(".")[2] != "created_at"), key=str
            )
            return {name: canonical(value[name]) for name in names}
        if isinstance(value, list | tuple):
            return [canonical(item) for item in value]
        if isinstance(value, Set):
            return sorted(encoded(item) for item in value)
        return value

    def encoded(value: Any) -> bytes:
        return bson.encode({"": canonical(value)}, codec_options=codec)

    with storable():
        return digest(encoded(content))


@contextmanager
def storable() -> Iterator[None]:
    try:
        yield
    except (InvalidDocument, OverflowError, RecursionError, ValueError) as error:
        raise InvalidCommand(
            f"The change cannot be stored as BSON ({error!s:.200}). Correct that value."
        ) from error


def revision_of(document: Mapping[str, Any], codec: CodecOptions[Any]) -> str:
    # The server orders new top-level fields in its own way.
    ordered = {name: document[name] for name in sorted(document)}
    return digest(bson.encode(ordered, codec_options=codec))
