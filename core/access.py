"""Who is asking, and the question that a catalogue's `authorize` function answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True)
class Principal:
    subject: str
    claims: Mapping[str, Any] = field(default_factory=dict)


class System:
    """The application itself, which may read everything."""

    def __repr__(self) -> str:
        return "SYSTEM"


SYSTEM = System()
Caller = Principal | System | str


class Access[S](NamedTuple):
    """`enter` is asked first, for anything about the tenant; `read` once per selection.

    With `administer`, `task` is "export", "audit", "rebuild" or "checkpoint", or "" for the rest. A
    rule that ignores it keeps them all for admins.
    """

    principal: Principal
    tenant: str
    settings: S
    action: Literal["enter", "read", "administer"]
    metric: str = ""
    kind: str = ""
    arguments: tuple[str, ...] = ()
    task: str = ""


def token_names_tenant(access: Access[Any]) -> bool:
    """The rule of a catalogue with no `authorize`: a `tenant` claim, and `admin: true` for more."""
    claims = access.principal.claims
    named = claims.get("tenant")
    tenants = named if isinstance(named, list) else [named]
    if not any(type(it) in (str, int) and str(it) == access.tenant for it in tenants):
        return False
    return access.action != "administer" or claims.get("admin") is True
