"""A tenant's settings, as an operation's own session sees them."""

from typing import Any

from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Session
from truetally.source.settings import find_settings, parsed
from truetally.store.store import Store


def read_settings(store: Store, tenant: str, session: Session) -> Any:
    """None if the catalogue or the tenant has none. A deleted tenant's are returned too."""
    declared = store.catalogue.settings
    if declared is None or store.settings is None:
        return None
    found = run_sync(find_settings(store.settings, store.catalogue, [tenant], session))
    return parsed(declared, tenant, found[0]) if found else None
