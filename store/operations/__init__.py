"""Fenced operations as they are stored: records, claims, leases and cross-system fences."""

from truetally.store.operations.fences import open_fence, release_fence
from truetally.store.operations.records import list_operations

__all__ = ["list_operations", "open_fence", "release_fence"]
