"""Commands are values, so that one definition serves the sync and the async hook."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from truetally.core.tenant import TenantId

Document = dict[str, Any]


class Current(NamedTuple):
    """What a command decides on, read in its own transaction. Do not change it in place."""

    document: Document | None
    settings: Document | None
    flags: frozenset[str]


class Decision(NamedTuple):
    """The whole new document, or None for no document, and the reason for the ledger."""

    document: Document | None
    reason: str


@dataclass(frozen=True)
class Command:
    """A change to one document, decided from its current state.

    `decide` is pure: it runs again after a write conflict. It refuses by raising a
    TruetallyError. `content` is all that the caller chose, and identifies a repeat.

    With a `tenant`, another tenant's document is not found. `settings_fields` is a projection
    of that tenant's settings document to read. With `on_settings`, the document to change is
    the settings document itself, and `document_id` is ignored.
    """

    kind: str
    document_id: Any
    content: Mapping[str, Any]
    decide: Callable[[Current], Decision]
    _: KW_ONLY
    tenant: TenantId | None = None
    settings_fields: Mapping[str, Any] | None = None
    reads_flags: bool = False
    on_settings: bool = False
    actor: str | None = None
