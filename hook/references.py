"""Keeps a write from naming something that an operation has deleted, or is about to."""

from truetally.core.errors import InvalidCommand
from truetally.core.footprint import value_at
from truetally.mongo.queries import Document, Session, find_one
from truetally.store.operations.guards import hold_guard
from truetally.store.store import Store


async def check_references(
    store: Store, before: Document | None, after: Document | None, session: Session
) -> None:
    """Only a write that adds a reference pays for this, with one read and one write."""
    declared, tenant = store.catalogue.settings, store.catalogue.tenant
    references = declared.references if declared else None
    if references is None or store.settings is None or after is None:
        return
    owner = tenant.of(value_at(after, tenant.path))
    added = set(references.of(after))
    if before is not None and tenant.of(value_at(before, tenant.path)) == owner:
        added.difference_update(references.of(before))
    if owner is None or not added:
        return
    await hold_guard(store, session, owner)
    fields = dict.fromkeys(references.fields, 1)
    settings = await find_one(store.settings, {"_id": tenant.value(owner)}, fields, session)
    if deleted := added.intersection(references.deleted(settings or {})):
        noun, key = min(deleted)
        raise InvalidCommand(
            f"The {noun} {key!r:.80} has been deleted. Leave it out, or bring it back first."
        )
