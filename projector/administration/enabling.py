"""What a backfill has left: the tenants that are not Fresh, and the documents that none counts."""

from collections.abc import Sequence
from typing import NamedTuple

from truetally.mongo.queries import Document
from truetally.projector.administration.fleet import TenantStatus, tenant_statuses
from truetally.projector.administration.problems import (
    Ownerless,
    Problem,
    backfill_problems,
    ownerless_documents,
)
from truetally.source.ownerless import has_documents
from truetally.store.store import Store


class Aftermath(NamedTuple):
    tenants: list[TenantStatus]
    ownerless: Ownerless
    problems: list[Problem]
    notes: list[str]

    def public(self) -> Document:
        return {
            "ownerless": self.ownerless.public(),
            "problems": [problem.public() for problem in self.problems],
            "notes": self.notes,
        }


def inspect_backfill(store: Store, names: Sequence[str] | None) -> Aftermath:
    """With no `names`, of every tenant."""
    tenants, ownerless = list(tenant_statuses(store, names)), ownerless_documents(store)
    problems, notes = list(backfill_problems(store, tenants)), []
    if ownerless.problem:
        problems.append(ownerless.problem)
    elif ownerless.documents != 0 or not tenants:
        notes.append(ownerless.detail)
    declared = store.catalogue.tenant
    notes += [
        f"The {declared.noun} {name!r:.80} has no documents in {store.source.name}."
        for name in names or ()
        if not has_documents(store.source, declared.selector(name))
    ]
    return Aftermath(tenants, ownerless, problems, notes)
