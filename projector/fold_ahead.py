"""Folds a wide batch a few tenants at a time, ahead of the position.

Cut by time, such a batch would write each row once per piece. Here each row is written once, and
the tenants' floors say that it holds the batch already. The fold that follows moves the position.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from pymongo import UpdateOne

from truetally.core.classifier import Classifier
from truetally.core.lifecycle import FOLDED
from truetally.core.times import to_timestamp
from truetally.mongo.queries import Session
from truetally.projector.fold import Batch, PositionMoved, fold_rows
from truetally.projector.leader import Leader
from truetally.store.store import Store

# A change writes about this many rows at most, in the catalogues seen so far.
_ROWS_PER_CHANGE = 5


def fold_ahead(leader: Leader, classifier: Classifier, batch: Batch) -> None:
    """Does nothing for a batch that one transaction can take, or that is one tenant's."""
    limit = leader.store.config.max_fold_rows // _ROWS_PER_CHANGE
    if len(batch.events) > limit:
        groups = list(_by_tenants(batch, limit))
        for tenants, part in groups if len(groups) > 1 else ():
            leader.transact(partial(_fold_part, leader.store, classifier, part, tenants))


def _by_tenants(batch: Batch, limit: int) -> Iterator[tuple[set[str], Batch]]:
    changes = batch.changes()
    places: defaultdict[str, list[int]] = defaultdict(list)
    for place, change in enumerate(changes):
        for tenant in {image.tenant for image in change[1:3] if image}:
            places[tenant].append(place)
    while places:
        tenants: set[str] = set()
        chosen: set[int] = set()
        while places and len(chosen) < limit:
            tenant, own = places.popitem()
            tenants.add(tenant)
            chosen.update(own)
        yield tenants, batch._replace(events=[changes[place] for place in sorted(chosen)])


def _fold_part(
    store: Store, classifier: Classifier, part: Batch, tenants: set[str], session: Session
) -> None:
    start = {"_id": "position", "time": to_timestamp(part.after)}
    if store.control.find_one(start, session=session) is None:
        raise PositionMoved
    floor, writes = to_timestamp(part.through), []
    for tenant, state in fold_rows(store, session, classifier, part, tenants).items():
        folded = [name for name, it in state.families.items() if it.lifecycle in FOLDED]
        if floors := {f"families.{name}.floor": floor for name in folded}:
            writes.append(UpdateOne({"_id": tenant}, {"$max": floors}))
    if writes:
        store.tenants.bulk_write(writes, session=session)
