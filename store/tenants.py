"""A tenant's control document: its allowlist entry, family states, fences and hidden partitions."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from truetally.core.lifecycle import TRANSITIONS, Lifecycle, Step
from truetally.core.times import ClusterTime, from_timestamp
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, listed
from truetally.store.store import Store

OVER_CAPACITY = "capacity"


class Build(NamedTuple):
    """What the rows of all tenants are built from.

    A family's rows count only in its current era, so one write makes it Stale everywhere.
    """

    definitions: dict[str, str]
    eras: dict[str, object]
    identity: Document | None
    cause: str | None

    @classmethod
    def parse(cls, document: Document | None) -> "Build":
        get = (document or {}).get
        return cls(get("definitions", {}), get("eras", {}), get("identity"), get("cause"))


class FamilyState(NamedTuple):
    lifecycle: Lifecycle
    epoch: int = 0
    # Changes at or below the floor are in the rows already, even if the position is behind it.
    floor: ClusterTime = 0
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
    def parse(cls, store: Store, build: Build, document: Document | None) -> "TenantState":
        get = (document or {}).get
        families = {
            name: _family_state(get("families", {}).get(name), build, name, definition)
            for name, definition in store.catalogue.definitions.items()
        }
        fences = [Fence(it["operation"], it["families"], it["effect"]) for it in get("fences", [])]
        return cls(get("allowed"), families, fences, get("hidden", []))


def _family_state(stored: Document | None, build: Build, name: str, definition: str) -> FamilyState:
    if stored is None:
        return FamilyState(Lifecycle.MISSING)
    lifecycle, cause = Lifecycle(stored["lifecycle"]), stored.get("cause")
    if build.definitions.get(name) != definition:
        lifecycle, cause = Lifecycle.INCOMPATIBLE, "definition"
    elif lifecycle != Lifecycle.STALE and stored.get("era") != build.eras.get(name):
        lifecycle, cause = Lifecycle.STALE, build.cause
    return FamilyState(lifecycle, stored["epoch"], from_timestamp(stored.get("floor")), cause)


async def read_build(store: Store, session: Session | None = None) -> Build:
    return Build.parse(await maybe_await(store.control.find_one({"_id": "build"}, session=session)))


async def read_tenants(
    store: Store, selector: Document, session: Session | None = None
) -> dict[str, TenantState]:
    build = await read_build(store, session)
    documents = await listed(store.tenants.find(selector, session=session))
    return {it["_id"]: TenantState.parse(store, build, it) for it in documents}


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
