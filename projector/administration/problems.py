"""What keeps a catalogue's counts from being stored or complete, for enable, status and doctor."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pymongo
from pymongo.errors import PyMongoError

from truetally.core.lifecycle import Lifecycle
from truetally.mongo.queries import Document
from truetally.projector.administration.fleet import TenantStatus, known_tenants
from truetally.source.ownerless import Group, Ownership, Reason, find_ownerless
from truetally.store.store import Store
from truetally.store.tenants import OVER_CAPACITY

_SEARCH_SECONDS = 20.0
_NAMED = 3

# cause: (what is wrong, the remedy)
_CAUSES = {
    "unclassified": (
        "Documents that cannot be classified",
        "Correct them or the classifier. `truetally query {TENANT} METRIC@SCOPE --json` lists "
        "examples.",
    ),
    "invalid-settings": (
        "Settings that cannot be read",
        "Correct them. `truetally query {TENANT}` names the fault.",
    ),
    OVER_CAPACITY: (
        "Rows over capacity",
        "Use fewer buckets in one row, or raise TRUETALLY_MAX_ROW_BUCKETS or "
        "TRUETALLY_MAX_ROW_BYTES. `truetally status {TENANT}` names the families.",
    ),
}


class Problem(NamedTuple):
    problem: str
    remedy: str
    mongosh: Sequence[str] = ()

    def public(self) -> Document:
        commands = {"mongosh": list(self.mongosh)} if self.mongosh else {}
        return {"problem": self.problem, "remedy": self.remedy, **commands}


class Ownerless(NamedTuple):
    """`documents` is None if they could not be counted in time."""

    documents: int | None
    groups: list[Group]
    detail: str
    problem: Problem | None = None

    def public(self) -> Document:
        reasons = [group._asdict() for group in self.groups]
        return {"documents": self.documents, "reasons": reasons, "detail": self.detail}


def tenant_problems(store: Store, tenants: Sequence[TenantStatus]) -> Iterator[Problem]:
    """Those that no projector can mend."""
    noun = store.catalogue.tenant.noun
    for cause, (what, remedy) in _CAUSES.items():
        if affected := [it for it in tenants if cause in it.causes]:
            documents = sum(it.unclassified for it in affected) if cause == "unclassified" else 0
            amount = f" ({documents:,} or more)" if documents else ""
            yield Problem(
                f"{what}{amount} keep {_listed(noun, affected)} from being Fresh.",
                remedy.format(TENANT=noun.upper()),
            )


def backfill_problems(store: Store, tenants: Sequence[TenantStatus]) -> Iterator[Problem]:
    """After a backfill, any enabled tenant that is not Fresh is one."""
    noun, enabled = store.catalogue.tenant.noun, [it for it in tenants if it.enabled]
    yield from tenant_problems(store, enabled)
    others = [
        it
        for it in enabled
        if it.lifecycle is not Lifecycle.FRESH and it.causes.isdisjoint(_CAUSES)
    ]
    if others:
        states = Counter(it.cause or it.lifecycle.value for it in others)
        yield Problem(
            f"The recount of {_listed(noun, others)} did not finish ({', '.join(states)}).",
            f"`truetally rebuild {noun.upper()}` tries again, and gives the reason.",
        )


def ownerless_documents(store: Store) -> Ownerless:
    """Some may rightly have no tenant. It is a problem if an id is mistyped, or none has one."""
    tenant, source = store.catalogue.tenant, store.source.name
    try:
        with pymongo.timeout(_SEARCH_SECONDS):
            known = None if store.settings is None else set(known_tenants(store))
            found = find_ownerless(store.source, tenant, known)
    except PyMongoError as error:
        if not error.timeout:
            raise
        return Ownerless(None, [], f"{source} could not be searched in {_SEARCH_SECONDS:.0f} s.")
    if not found.ownerless:
        owned = f"Every document in {source} is counted for a {tenant.noun}."
        return Ownerless(0, [], owned if found.has_owned else f"{source} has no documents.")
    total = sum(group.documents for group in found.ownerless)
    why = "; ".join(f"{it.documents:,} {_why(store, it)}" for it in found.ownerless)
    detail = f"{total:,} document(s) in {source} belong to no {tenant.noun}: {why}."
    return Ownerless(total, found.ownerless, detail, _ownership_problem(store, found, detail))


def _ownership_problem(store: Store, found: Ownership, detail: str) -> Problem | None:
    if found.has_owned and all(it.reason is not Reason.WRONG_TYPE for it in found.ownerless):
        return None
    tenant = store.catalogue.tenant
    settings = "" if store.settings is None else f", as is the _id in {store.settings.name}"
    return Problem(
        detail,
        f"The catalogue says that {tenant.path} is of the type {tenant.type.__name__}{settings}. "
        "Correct its Tenant (path, type, uuid_representation), or the documents.",
    )


def _why(store: Store, group: Group) -> str:
    path = store.catalogue.tenant.path
    if group.reason is Reason.MISSING:
        return f"have no {path}" if group.stored_type == "missing" else f"have null in {path}"
    if group.reason is Reason.UNKNOWN_TENANT and store.settings is not None:
        return f"have a {path} that no document in {store.settings.name} has as its _id"
    return f"have a {path} that is no valid id ({group.stored_type})"


def _listed(noun: str, tenants: Sequence[TenantStatus]) -> str:
    names = ", ".join(f"{it.tenant!r:.80}" for it in tenants[:_NAMED])
    return f"{len(tenants):,} {noun}(s) ({names}{', ...' if tenants[_NAMED:] else ''})"
