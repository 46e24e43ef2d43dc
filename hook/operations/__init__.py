"""Fenced operations: changes too large for one transaction."""

from truetally.hook.operations.bulk import Matching, Planned
from truetally.hook.operations.imports import Import
from truetally.hook.operations.library import Operations
from truetally.hook.operations.procedure import Finding, Procedure
from truetally.hook.operations.rewrites import Rewrite
from truetally.hook.operations.worker import Worker
from truetally.store.operations.claims import Claim
from truetally.store.operations.records import Record

__all__ = [
    "Claim",
    "Finding",
    "Import",
    "Matching",
    "Operations",
    "Planned",
    "Procedure",
    "Record",
    "Rewrite",
    "Worker",
]
