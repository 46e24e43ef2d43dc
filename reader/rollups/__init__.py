"""Answering a caller's own pipeline: from a rollup where one serves it, and otherwise live."""

from truetally.reader.rollups.answers import Answer, DocumentCount
from truetally.store.rollups.records import Rollup

__all__ = ["Answer", "DocumentCount", "Rollup"]
