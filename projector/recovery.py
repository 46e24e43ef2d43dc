"""Finishes or rolls back the operations whose workers are gone."""

import logging

from truetally.hook.operations.runner import Runner
from truetally.mongo.driver import run_sync
from truetally.projector.leader import Leader
from truetally.store import metrics
from truetally.store.operations.records import find_abandoned

log = logging.getLogger("truetally.projector")

RECOVERIES = metrics.counter("operation_recoveries", "Abandoned operations taken over", "result")


def recover_operations(leader: Leader) -> None:
    runner = Runner(leader.store, on_step=lambda record: leader.check())
    for record in run_sync(find_abandoned(leader.store)):
        leader.check()
        facts = {"operation": record.id, "kind": record.kind}
        try:
            if runner.recover(record):
                RECOVERIES.labels("ended").inc()
                log.info("ended an abandoned operation", extra=facts)
        except Exception as error:  # a catalogue's own code runs here, and must not end the daemon
            leader.check()
            RECOVERIES.labels("failed").inc()
            log.warning("a recovery failed", extra={**facts, "error": f"{error!r:.500}"})
