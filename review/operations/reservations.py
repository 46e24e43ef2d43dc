"""Removes reservations that have expired."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from truetally.core.errors import DocumentNotFound, InvalidCommand, InvalidSettings
from truetally.hook import Hook
from truetally.hook.operations import Operations, Procedure
from truetally.mongo.queries import SIMPLE, Document
from truetally.review.commands import expire_reservations


class ReservationExpiry(Procedure):
    """Made of point writes, so it claims no fence and holds up no operation.

    It keeps no place: what expired while a project was deleted is found once that is restored.
    """

    def sweep(self, operations: Operations) -> Iterator[Callable[[], object]]:
        store = operations.store
        hook = Hook(store.database, store.catalogue, store.config)
        # This machine's clock may be ahead, and a reservation must never go early.
        now = store.database.command("hello")["localTime"]
        expired = {"expires_at": {"$lte": now, "$not": {"$type": "array"}}}
        due: Document = {"reservations": {"$elemMatch": expired}}

        def expire(project_id: str, study_id: Any) -> None:
            # The study is malformed, or was deleted or hidden just now.
            with suppress(DocumentNotFound, InvalidCommand):
                hook.apply(expire_reservations(project_id, study_id, now))

        def due_in(project_id: str) -> Iterator[Callable[[], object]]:
            try:
                visible = operations.visible_filter(project_id)
            except InvalidSettings:
                return
            found = store.source.find(visible | due, ["_id"], collation=SIMPLE, batch_size=1_000)
            with found as studies:
                yield from (partial(expire, project_id, study["_id"]) for study in studies)

        owners: list[Document] = [{"$match": due}, {"$group": {"_id": "$project_id"}}]
        for owner in store.source.aggregate(owners, collation=SIMPLE).to_list():
            if project_id := store.catalogue.tenant.of(owner["_id"]):
                yield from due_in(project_id)
