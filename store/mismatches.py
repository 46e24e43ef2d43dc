"""The evidence of stored counts that were found wrong, or that differ from a platform's own."""

from datetime import UTC, datetime

from truetally.core.times import ClusterTime, format_time
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session
from truetally.store.store import Store

MAX_EVIDENCE = 1_000


async def record_mismatch(
    store: Store, session: Session, tenant: str, family: str, at: ClusterTime, evidence: Document
) -> None:
    place = {"tenant": tenant, "family": family, "as_of": format_time(at)}
    record = {**place, **evidence, "found_at": datetime.now(UTC)}
    await maybe_await(store.own("mismatches").insert_one(record, session=session))
