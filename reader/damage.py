"""A reader cannot mend rows, so it asks the lease holder for an audit when it finds them wrong."""

import logging
import time

from pymongo.errors import PyMongoError

from truetally.store import jobs, metrics
from truetally.store.store import Store

log = logging.getLogger("truetally.reader")

# Every read meets the damage until it is repaired, and an audit is a whole recount.
_PAUSE_SECONDS = 60
_MAX_TENANTS = 10_000


class DamageReports:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._reported_at: dict[str, float] = {}

    async def report(self, tenant: str, sign: str) -> None:
        now = time.monotonic()
        if tenant in self._reported_at and now < self._reported_at[tenant] + _PAUSE_SECONDS:
            return
        if len(self._reported_at) >= _MAX_TENANTS:
            self._reported_at = {}
        self._reported_at[tenant] = now
        metrics.DAMAGE_REPORTS.inc()
        log.error("stored counts are wrong; answering live", extra={"tenant": tenant, "sign": sign})
        try:
            await jobs.submit(self._store, "audit", tenant)
        except PyMongoError as error:
            advice = (
                "no audit could be asked for; run `truetally audit`, or grant the requester role"
            )
            log.error(advice, extra={"tenant": tenant, "error": str(error)})
