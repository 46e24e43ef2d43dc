"""Fenced operations as they are stored: records, claims, leases and cross-system fences."""

from truetally.store.operations.fences import (
    finish_rewrite,
    open_fence,
    open_rewrite,
    release_fence,
)
from truetally.store.operations.records import list_operations

__all__ = ["finish_rewrite", "list_operations", "open_fence", "open_rewrite", "release_fence"]
