"""The switches, and the allowlist. Readers see them in the same snapshot as the data."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from truetally.core.catalogue import Catalogue
from truetally.core.errors import InvalidCatalogue, InvalidCommand
from truetally.core.family import check_name
from truetally.core.lifecycle import FallbackReason
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session
from truetally.store import metrics
from truetally.store.control import start_builds
from truetally.store.store import Store
from truetally.store.tenants import invalidate
from truetally.store.transactions import transact

# Off until set. The switches of one family or consumer are on until set.
_FLEET = ("serve", "write", "shadow", "all-projects")


@dataclass(frozen=True)
class Switches:
    """Names are "serve", "write", "shadow", "all-projects", the catalogue's flags,
    "serve:FAMILY", "write:FAMILY" and "consumer:NAME"."""

    values: dict[str, bool]
    mode_epoch: int

    @classmethod
    def parse(cls, document: Document | None) -> Switches:
        return cls((document or {}).get("values", {}), (document or {}).get("mode_epoch", 0))

    def is_on(self, name: str) -> bool:
        return self.values.get(name, ":" in name)

    def flags(self, catalogue: Catalogue) -> frozenset[str]:
        return frozenset(filter(self.is_on, catalogue.flags))

    def allows(self, allowed: bool | None) -> bool:
        """`allowed` is the tenant's own entry, which beats the wildcard."""
        return self.is_on("all-projects") if allowed is None else allowed

    def writes(self, family: str) -> bool:
        return self.is_on("write") and self.is_on(f"write:{family}")

    def refusal(self, families: Iterable[str], consumer: str | None) -> FallbackReason | None:
        names = list(families)
        if not all(map(self.is_on, ["serve", *(f"serve:{name}" for name in names)])):
            return FallbackReason.SERVE_OFF
        if not all(map(self.writes, names)):
            return FallbackReason.WRITE_OFF
        if consumer is not None and not self.is_on(f"consumer:{consumer}"):
            return FallbackReason.CONSUMER_OFF
        return None

    def table(self, catalogue: Catalogue) -> dict[str, bool]:
        return {name: self.is_on(name) for name in (*switch_names(catalogue), *self.values)}


def switch_names(catalogue: Catalogue) -> list[str]:
    return [
        *_FLEET,
        *catalogue.flags,
        *(f"serve:{name}" for name in catalogue.families),
        *(f"write:{name}" for name in catalogue.definitions),
    ]


async def read_switches(store: Store, session: Session | None = None) -> Switches:
    return Switches.parse(
        await maybe_await(store.control.find_one({"_id": "switches"}, session=session))
    )


async def set_switch(store: Store, name: str, on: bool) -> None:
    _check_switch(store.catalogue, name)

    async def work(session: Session) -> None:
        if (await read_switches(store, session)).values.get(name) is on:
            return
        change = {"$set": {f"values.{name}": on}, "$inc": {"mode_epoch": 1}}
        await maybe_await(store.control.update_one({"_id": "switches"}, change, session=session))
        if on:
            return
        # Folding stops, so the rows from before must never be served again.
        kind, _, family = name.partition(":")
        if kind == "write":
            await start_builds(store, session, [family] if family else None)
        if kind == "all-projects":
            await invalidate(store, session, {"allowed": None}, "disabled")

    await transact(store, work)
    metrics.SWITCH_CHANGES.inc()


async def restore_switches(store: Store, earlier: Switches) -> None:
    """A switch that has been set since stays."""
    merged = {
        "values": {"$mergeObjects": [{"$literal": earlier.values}, "$values"]},
        "mode_epoch": {"$max": ["$mode_epoch", earlier.mode_epoch + 1]},
    }
    await maybe_await(store.control.update_one({"_id": "switches"}, [{"$set": merged}]))


async def allow(store: Store, tenants: Iterable[str] | None) -> list[str]:
    """Allowlists the tenants, or all of them, and turns on the needed switches never set.

    Returns the switches that an operator turned off, which stay off.
    """
    values = (await read_switches(store)).values
    for name in ("serve", "write"):
        if name not in values:
            await set_switch(store, name, True)
    if tenants is None:
        await set_switch(store, "all-projects", True)
    for tenant in tenants or ():
        await maybe_await(store.tenants.update_one({"_id": tenant}, _allowed(True), upsert=True))
        metrics.SWITCH_CHANGES.inc()
    needed = [name for name in values if name.partition(":")[0] in ("serve", "write")]
    return [name for name in needed if not values[name]]


async def disallow(store: Store, tenant: str) -> None:
    async def work(session: Session) -> None:
        selector = {"_id": tenant}
        await maybe_await(
            store.tenants.update_one(selector, _allowed(False), True, session=session)
        )
        await invalidate(store, session, selector, "disabled")

    await transact(store, work)
    metrics.SWITCH_CHANGES.inc()


def _allowed(allowed: bool) -> dict[str, Any]:
    return {"$set": {"allowed": allowed}}


def _check_switch(catalogue: Catalogue, name: str) -> None:
    kind, _, consumer = name.partition(":")
    if kind == "consumer":
        try:
            check_name(consumer)
        except InvalidCatalogue as error:
            raise InvalidCommand(str(error)) from None
    elif name not in switch_names(catalogue):
        raise InvalidCommand(
            f"There is no switch {name!r}. Choose consumer:NAME or one of: "
            f"{', '.join(switch_names(catalogue))}."
        )
