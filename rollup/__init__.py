"""Analysing, matching and rewriting pipelines. Nothing here does I/O.

definition = analyse("orders", example, by=["channel"])  # or UnsupportedPipeline
outcome = match(definition, pipeline)  # a Plan, or a Mismatch with its reason
"""

from truetally.core.errors import InvalidPipeline, RollupNotFound, UnsupportedPipeline
from truetally.rollup.definition import Definition, analyse
from truetally.rollup.matching import Mismatch, Plan, match
from truetally.rollup.pipelines import MAX_BYTES, MAX_DEPTH, MAX_STAGES

__all__ = [
    "MAX_BYTES",
    "MAX_DEPTH",
    "MAX_STAGES",
    "Definition",
    "InvalidPipeline",
    "Mismatch",
    "Plan",
    "RollupNotFound",
    "UnsupportedPipeline",
    "analyse",
    "match",
]
