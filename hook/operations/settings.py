"""A tenant's settings, as an operation's own session sees them."""

from typing import Any

from truetally.core.errors import InvalidSettings
from truetally.mongo.queries import Session
from truetally.store.store import Store


def read_settings(store: Store, tenant: str, session: Session) -> Any:
    """None if the catalogue or the tenant has none. A deleted tenant's are returned too."""
    declared = store.catalogue.settings
    if declared is None or store.settings is None:
        return None
    found = store.settings.find_one({"_id": store.catalogue.tenant.value(tenant)}, session=session)
    try:
        return None if found is None else declared.parse(found)
    except (ValueError, TypeError, KeyError) as error:
        raise InvalidSettings(
            f"The document {tenant!r} in {declared.collection} cannot be read ({error}). "
            "Correct it."
        ) from error
