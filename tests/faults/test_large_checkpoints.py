"""A project whose count outlasts the server's snapshot window."""

import pytest

from tests.support.tools import TAPPED, Tap, failing
from tests.support.world import SCREENING
from truetally.core import TruetallyError
from truetally.projector import Admin
from truetally.reader import SYSTEM


def test_its_checkpoint_waits_for_an_audit_and_then_takes_the_stored_counts(world):
    world.add_project(studies=10)
    world.store.rows.update_many({"buckets.[0,0]": 10}, {"$set": {"buckets.[0,0]": 110}})
    admin = Admin(*Tap(world).parts)

    def checkpoint():
        with failing(world, TAPPED, ["aggregate"], on=world.studies, errorCode=239):
            return admin.run_job("checkpoint", "p1")["checkpoint_id"]

    with pytest.raises(TruetallyError):
        checkpoint()
    assert world.store.jobs.count_documents({"kind": "audit", "state": "queued"}) == 1
    world.admin.audit("p1")
    assert world.reader.checkpoint("p1", checkpoint(), caller=SYSTEM)[SCREENING]["total"] == 10
