"""Which rollup serves a pipeline, or why none does."""

from typing import NamedTuple

from truetally.core.lifecycle import FallbackReason
from truetally.mongo.queries import Document
from truetally.reader.rollups.answers import Fallback
from truetally.rollup.matching import Mismatch, Plan, match_shape
from truetally.rollup.shape import Shape
from truetally.store.rollups.records import Rollup, State


class Choice(NamedTuple):
    rollup: Rollup
    plan: Plan


def choose(rollups: list[Rollup], shape: Shape | Mismatch | None) -> Choice | Fallback:
    """The smallest that serves the pipeline. With no shape, the caller wants none."""
    if shape is None:
        return Fallback.of(FallbackReason.REQUESTED)
    if isinstance(shape, Mismatch):
        return Fallback(FallbackReason.UNSUPPORTED, shape.reason)
    plans = [(it, match_shape(it.definition, shape)) for it in rollups]
    matching = [Choice(it, plan) for it, plan in plans if isinstance(plan, Plan)]
    if fresh := [it for it in matching if it.rollup.state is State.FRESH]:
        return min(fresh, key=lambda it: it.rollup.estimated_rows)
    for rollup, _ in matching:
        is_building = rollup.state is State.BUILDING
        fallback = Fallback.of(FallbackReason.REBUILDING if is_building else FallbackReason.STALE)
        return fallback._replace(detail=rollup.problem or fallback.detail)
    reasons = [plan.reason for _, plan in plans if isinstance(plan, Mismatch)]
    if len(reasons) > 1:
        reasons = [f"{it.name}: {reason}" for it, reason in zip(rollups, reasons, strict=True)]
    no_rollup = Fallback.of(FallbackReason.NO_ROLLUP)
    return no_rollup._replace(detail=" ".join(reasons) or no_rollup.detail)


def explanation(rollups: list[Rollup], shape: Shape | Mismatch) -> Document:
    def verdict(rollup: Rollup) -> Document:
        alone = choose([rollup], shape)
        reason = alone.detail if isinstance(alone, Fallback) else None
        return {"name": rollup.name, "serves": reason is None, "reason": reason}

    chosen = choose(rollups, shape)
    fallback = chosen if isinstance(chosen, Fallback) else None
    return {
        "rollup": chosen.rollup.name if isinstance(chosen, Choice) else None,
        "fallback_reason": fallback and fallback.reason.value,
        "reason": fallback and fallback.detail,
        "rollups": list(map(verdict, rollups)),
    }
