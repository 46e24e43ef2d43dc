"""Guards order a point write against an operation that takes away what the write refers to.

Transactions conflict only over documents that both write. A write that has read "the search
exists" could therefore commit after the search was emptied. So it also writes one of its tenant's
guards, and the operation writes them all between changing the settings and clearing up. Each such
write has then either committed, or runs again and sees the new settings.
"""

from zlib import crc32

from pymongo import UpdateOne

from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session
from truetally.store.operations.records import records
from truetally.store.store import Store

# Writers conflict only when their sessions share one. Every release must use the same number.
_GUARDS_PER_TENANT = 256
_TOUCH = {"$inc": {"writes": 1}}


def _guard(tenant: str, number: int) -> Document:
    return {"_id": {"guard_of": tenant, "number": number}}


def _all_guards(tenant: str) -> list[Document]:
    return [_guard(tenant, number) for number in range(_GUARDS_PER_TENANT)]


async def hold_guard(store: Store, session: Session, tenant: str) -> None:
    """By session, so that a transaction of many commands holds only one."""
    guard = _guard(tenant, crc32(session.session_id["id"]) % _GUARDS_PER_TENANT)
    await maybe_await(records(store).update_one(guard, _TOUCH, upsert=True, session=session))


def await_guarded_writes(store: Store, tenant: str) -> None:
    """Outside a transaction, a write waits for the transaction that holds its document."""
    writes = [UpdateOne(guard, _TOUCH, upsert=True) for guard in _all_guards(tenant)]
    records(store).bulk_write(writes)


def drop_guards(store: Store, session: Session, tenant: str) -> None:
    keys = [guard["_id"] for guard in _all_guards(tenant)]
    records(store).delete_many({"_id": {"$in": keys}}, session=session)
