"""A tenant's control document: its allowlist entry, family states, fences and hidden partitions."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pymongo import UpdateOne

from truetally.core.lifecycle import FOLDED, TRANSITIONS, Lifecycle, Step
from truetally.core.times import ClusterTime, from_timestamp, to_timestamp
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, listed
from truetally.store.control import Build, read_build
from truetally.store.store import Store

OVER_CAPACITY = "capacity"


class FamilyState(NamedTuple):
    lifecycle: Lifecycle
    # Rises with every step, so that a reconcile applies once, and only to the rows that it read.
    version: int = 0
    # When its recount began. It stands in for the last change until there is one.
    claimed_at: ClusterTime = 0
    cause: str | None = None


class Fence(NamedTuple):
    """An operation's claim. `effect` is what reads of its families get meanwhile."""

    operation: str
    families: list[str]
    effect: Literal["none", "live", "unavailable"]


@dataclass(frozen=True)
class TenantState:
    allowed: bool | None
    families: dict[str, FamilyState]
    fences: list[Fence]
    hidden: list[Any]

    @classmethod
    def parse(cls, store: Store, build: Build, document: Document | None) -> TenantState:
        get = (document or {}).get
        families = {
            name: _family_state(get("families", {}).get(name), build, name, definition)
            for name, definition in store.catalogue.definitions.items()
        }
        fences = [Fence(it["operation"], it["families"], it["effect"]) for it in get("fences", [])]
        return cls(get("allowed"), families, fences, get("hidden", []))

    def has_versions(self, versions: Mapping[str, int]) -> bool:
        """Whether these families are being folded, and have taken no step since."""
        states = ((self.families.get(name), version) for name, version in versions.items())
        return all(
            it and it.lifecycle in FOLDED and it.version == version for it, version in states
        )


def _family_state(stored: Document | None, build: Build, name: str, definition: str) -> FamilyState:
    if stored is None:
        return FamilyState(Lifecycle.MISSING)
    lifecycle, cause = Lifecycle(stored["lifecycle"]), stored.get("cause")
    if build.definitions.get(name) != definition:
        lifecycle, cause = Lifecycle.INCOMPATIBLE, "definition"
    elif lifecycle != Lifecycle.STALE and stored.get("era") != build.ids.get(name):
        lifecycle, cause = Lifecycle.STALE, build.cause
    return FamilyState(lifecycle, stored["epoch"], from_timestamp(stored.get("claimed_at")), cause)


async def read_states(
    store: Store, tenants: Collection[str], session: Session
) -> dict[str, TenantState | None]:
    """Of those that have a document. It is None where that is damaged."""
    build, states = await read_build(store, session), dict[str, TenantState | None]()
    for document in await listed(store.tenants.find(_named(tenants), session=session)):
        try:
            states[document["_id"]] = TenantState.parse(store, build, document)
        except AttributeError, KeyError, TypeError, ValueError:
            states[document["_id"]] = None
    return states


async def has_versions(
    store: Store, session: Session, tenant: str, versions: Mapping[str, int]
) -> bool:
    state = (await read_states(store, [tenant], session)).get(tenant)
    return state is not None and state.has_versions(versions)


async def forget_families(store: Store, session: Session, tenants: Collection[str]) -> None:
    update = {"$unset": {"families": ""}}
    await maybe_await(store.tenants.update_many(_named(tenants), update, session=session))


async def register(store: Store, session: Session, tenants: Collection[str]) -> None:
    """Gives each a document that leaves the decision to the wildcard."""
    writes = [UpdateOne({"_id": it}, {"$set": {"allowed": None}}, upsert=True) for it in tenants]
    await maybe_await(store.tenants.bulk_write(writes, session=session))


async def claim(
    store: Store,
    session: Session,
    tenants: Collection[str],
    build_ids: Mapping[str, object],
    at: ClusterTime,
) -> None:
    """Makes these families Rebuilding, each in its build."""
    update = transition("claim", build_ids, claimed_at=to_timestamp(at))
    update["$set"].update({f"families.{name}.era": it for name, it in build_ids.items()})
    if writes := [UpdateOne({"_id": it}, update, upsert=True) for it in tenants]:
        await maybe_await(store.tenants.bulk_write(writes, session=session))


async def take_step(
    store: Store, session: Session, tenants: Collection[str], step: Step, families: Iterable[str]
) -> None:
    update = transition(step, families)
    await maybe_await(store.tenants.update_many(_named(tenants), update, session=session))


async def find_unfresh(store: Store, families: Collection[str], wildcard: bool) -> list[str]:
    """The enabled tenants for which one of these families is not Fresh."""
    build = await read_build(store)
    signs: list[Document] = []
    for name in families:
        signs.append({f"families.{name}.lifecycle": {"$ne": Lifecycle.FRESH.value}})
        signs.append({f"families.{name}.era": {"$ne": build.ids.get(name)}})
    if not signs:
        return []
    allowed = [True, None] if wildcard else [True]
    selector = {"_id": {"$type": "string"}, "allowed": {"$in": allowed}, "$or": signs}
    return [it["_id"] for it in await listed(store.tenants.find(selector, {"_id": 1}))]


async def find_over_capacity(store: Store) -> list[str]:
    signs = [{f"families.{name}.cause": OVER_CAPACITY} for name in store.catalogue.definitions]
    found = await listed(store.tenants.find({"$or": signs}, {"_id": 1})) if signs else []
    return [it["_id"] for it in found]


async def list_tenants(store: Store) -> list[str]:
    """Those that have a control document."""
    return [it["_id"] for it in await listed(store.tenants.find({}, {"_id": 1}))]


async def count_not_disabled(store: Store) -> int:
    return int(await maybe_await(store.tenants.count_documents({"allowed": {"$ne": False}})))


async def count_fences(store: Store) -> int:
    fenced = await listed(store.tenants.find({"fences.0": {"$exists": True}}, {"fences": 1}))
    return sum(len(it["fences"]) for it in fenced)


async def estimated_count(store: Store) -> int:
    return int(await maybe_await(store.tenants.estimated_document_count()))


async def read_allowlist(store: Store) -> dict[str, bool]:
    entries = {"_id": {"$type": "string"}, "allowed": {"$type": "bool"}}
    found = await listed(store.tenants.find(entries, {"allowed": 1}))
    return {it["_id"]: it["allowed"] for it in found}


async def restore_allowlist(store: Store, allowlist: Mapping[str, bool]) -> None:
    """An entry that exists stays."""
    writes = [
        UpdateOne({"_id": it}, [{"$set": {"allowed": {"$ifNull": ["$allowed", on]}}}], True)
        for it, on in allowlist.items()
    ]
    if writes:
        await maybe_await(store.tenants.bulk_write(writes, ordered=False))


def _named(tenants: Collection[str]) -> Document:
    return {"_id": {"$in": list(tenants)}}


def transition(step: Step, families: Iterable[str], **fields: object) -> Document:
    """The update that takes one step of the lifecycle."""
    changes = {"lifecycle": TRANSITIONS[step][1].value, "cause": None, **fields}
    names = list(families)
    return {
        "$set": {f"families.{name}.{key}": changes[key] for name in names for key in changes},
        "$inc": {f"families.{name}.epoch": 1 for name in names},
    }


async def invalidate(
    store: Store,
    session: Session | None,
    selector: Document,
    cause: str,
    families: Iterable[str] | None = None,
) -> None:
    """Makes families of the selected tenants Stale. Anyone may, at any time."""
    if families is None:
        # The leader may hold a catalogue with families that this process lacks.
        families = {*store.catalogue.definitions, *(await read_build(store, session)).definitions}
    update = transition("invalidate", families, cause=cause)
    await maybe_await(store.tenants.update_many(selector, update, session=session))


async def invalidate_tenants(
    store: Store,
    session: Session,
    tenants: Collection[str],
    cause: str,
    families: Iterable[str] | None = None,
) -> None:
    await invalidate(store, session, _named(tenants), cause, families)
