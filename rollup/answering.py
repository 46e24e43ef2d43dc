"""The one aggregation that answers a pipeline: rows, then the source's edges, then the merge."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bson import DatetimeMS, Int64

from truetally.rollup import times
from truetally.rollup.conditions import joined, rewritten
from truetally.rollup.expressions import has_type, is_object
from truetally.rollup.layout import UNCOUNTED, Layout
from truetally.rollup.matching import BranchPlan, Plan
from truetally.rollup.pipelines import Document, Pipeline, signature
from truetally.rollup.shape import Accumulator
from truetally.rollup.stages import Carrier
from truetally.rollup.sums import HAS_LONGS, LONGS_AS_DOUBLES, ONLY_INTS

# The rows that differ from the stored ones, by id. None stands for one that is gone.
Overlay = Mapping[bytes, Document | None]

# Such a row has one entry. Testing each entry of a large set would cost more than merging it.
_MARK = {"$getField": {"field": "uncounted", "input": {"$first": "$entries"}}}
# A $match would be merged with the one that chooses the rows, and might be tested before it.
_REFUSE_UNCOUNTED = {"$redact": {"$cond": [_MARK, {"$toInt": _MARK}, "$$KEEP"]}}


class Answering:
    def __init__(self, layout: Layout, plan: Plan, overlay: Overlay, rows: str) -> None:
        """`rows` names the collection of rows."""
        self._layout, self._plan, self._overlay, self._rows = layout, plan, overlay, rows
        self._groupings = sorted({branch.grouping for branch in plan.branches})
        definition, conditions = layout.definition, plan.conditions
        self._row_tests = [rewritten(condition, layout.row_path) for condition in conditions]
        if len(definition.groupings) > 1:
            self._row_tests.append({"grouping": {"$in": self._groupings}})
        self._edges: list[Document] = []
        if definition.times:
            self._cover_time()
        else:
            self._row_tests.append({"slot": times.UNDATED_SLOT})

    def stored_rows(self, narrowing: Document | None = None) -> Document:
        """The $match for the stored rows that the answer reads."""
        tests = [*self._row_tests, *([narrowing] if narrowing else [])]
        replaced = [{"_id": {"$nin": list(self._overlay)}}] if self._overlay else []
        return {"$match": joined(tests + replaced)}

    def pipeline(self, narrowing: Document | None = None) -> Pipeline:
        """It runs on the collection of rows."""
        plan = self._plan
        if plan.branches[0].branch.facet is None:
            return self._entries(narrowing) + _merging(plan.branches[0])
        # Facets with the same dates of their own, usually none, share one reading.
        readings: dict[bytes, list[BranchPlan]] = {}
        for it in plan.branches:
            readings.setdefault(signature(it.branch.ranges), []).append(it)
        stages: Pipeline = []
        for number, branches in enumerate(readings.values()):
            conditions = [*plan.conditions, *branches[0].branch.ranges]
            part = replace(plan, conditions=conditions, branches=branches)
            entries = Answering(self._layout, part, self._overlay, self._rows)._entries(narrowing)
            entries.append({"$set": {"reading": number}})
            union = {"$unionWith": {"coll": self._rows, "pipeline": entries}}
            stages += [union] if stages else entries
        facets = {}
        for it in plan.branches:
            reading = list(readings).index(signature(it.branch.ranges))
            own = {"$match": {"reading": reading, "grouping": it.grouping}}
            facets[it.branch.facet] = [own, *_merging(it)]
        return [*stages, {"$facet": facets}, *plan.shape.after_facet]

    def _entries(self, narrowing: Document | None) -> Pipeline:
        stages = [self.stored_rows(narrowing)]
        changed = [
            {name: value for name, value in row.items() if name != "state"}
            for row in self._overlay.values()
            if row and row.get("grouping") in self._groupings
        ]
        if changed:
            rows = [{"$documents": {"$literal": changed}}, {"$match": joined(self._row_tests)}]
            stages.append({"$unionWith": {"pipeline": rows}})
        stages += [_REFUSE_UNCOUNTED, {"$unwind": "$entries"}]
        if self._edges:
            stages += map(self._edges_of, self._groupings)
        return stages

    def _cover_time(self) -> None:
        conditions, (path, *others) = self._plan.conditions, self._layout.definition.times
        cover = times.cover(conditions, path, self._layout.grains)
        slots = [{"slot": {"$gte": Int64(low), "$lt": Int64(high)}} for low, high in cover.slots]
        self._row_tests.append({"$or": slots})
        if cover.edges:
            self._edges.append(_within(path, cover.edges))
        bounds = [it for it in conditions if times.is_bound(it, path)]
        for place, other in enumerate(others, 1):
            if days := times.ragged_days(conditions, other):
                self._row_tests.append({f"of.day{place}": {"$nin": list(map(DatetimeMS, days))}})
                ragged = _within(other, [(day, day + times.DAY_MS) for day in days])
                self._edges.append(joined([ragged, *bounds]))

    def _edges_of(self, place: int) -> Document:
        definition = self._layout.definition
        grouping = definition.groupings[place]
        # The edges lie within the caller's bounds, which would tempt the planner to scan them all.
        tests = [it for it in self._plan.conditions if not times.is_bound(it, definition.times[0])]
        edges = {"$or": self._edges} if len(self._edges) > 1 else self._edges[0]
        carrier = Carrier(grouping, {})
        entry: Document = {"n": 1}
        used = {n for it in self._plan.branches if it.grouping == place for n in it.accumulators}
        for number in sorted(it for it in used if it is not None):
            accumulator = grouping.accumulators[number]
            value = entry[f"v{number}"] = carrier.value(accumulator)
            if accumulator.operator == "$sum":
                entry[f"w{number}"] = {"$cond": [has_type([value], "long"), HAS_LONGS, ONLY_INTS]}
            elif accumulator.operator == "$avg":
                entry[f"w{number}"] = {"$cond": [{"$isNumber": [value]}, 1, 0]}
        stages = [
            {"$match": joined([edges, *tests, *definition.fixed])},
            *carrier.stages(),
            {"$replaceWith": {"grouping": place, "of": carrier.key(), "entries": entry}},
        ]
        return {"$unionWith": {"coll": definition.collection, "pipeline": stages}}


def _within(path: str, intervals: list[times.Interval]) -> Document:
    """Arrays of dates are left out, because rows keep those whole."""
    ranges = [{path: {"$gte": DatetimeMS(low), "$lt": DatetimeMS(high)}} for low, high in intervals]
    return {"$or": ranges, "$expr": has_type(f"${path}", "date")}


def _merging(planned: BranchPlan) -> Pipeline:
    branch = planned.branch
    key = branch.grouping.key
    if not branch.grouping.has_constant_key:
        # The caller's own shape, because it decides whether missing and null are one group.
        key = {name: f"$of.k{n}" for n, name in enumerate(key)} if is_object(key) else "$of.k0"
    group: Document = {"_id": key}
    outputs: Document = {"_id": "$_id"}
    for field, accumulator, place in zip(
        branch.outputs, branch.grouping.accumulators, planned.accumulators, strict=True
    ):
        if place is None:
            group["n"], outputs[field] = {"$sum": "$entries.n"}, "$n"
        else:
            merged, outputs[field] = _merged(accumulator, f"v{place}", f"w{place}")
            group |= merged
    return [{"$group": group}, {"$replaceWith": outputs}, *branch.later]


def _merged(accumulator: Accumulator, value: str, fact: str) -> tuple[Document, Any]:
    """The accumulators that merge its entries, and the expression that finishes them."""
    operator, values, facts = accumulator.operator, f"$entries.{value}", f"$entries.{fact}"
    if operator == "$sum":
        return {value: {"$sum": values}, fact: {"$max": facts}}, _typed(f"${value}", f"${fact}")
    if operator == "$avg":
        average = {"$cond": [f"${fact}", {"$divide": [f"${value}", f"${fact}"]}, None]}
        return {value: {"$sum": values}, fact: {"$sum": facts}}, average
    if not accumulator.sort:
        return {value: {operator: values}}, f"${value}"
    takes_first = operator in ("$top", "$first")
    order = {f"entries.{value}.present": -1 if takes_first else 1}
    for number, (_, direction) in enumerate(accumulator.sort):
        order[f"entries.{value}.s{number}"] = direction
    chosen = {"sortBy": order, "output": f"{values}.output"}
    return {value: {"$top" if takes_first else "$bottom": chosen}}, f"${value}"


def _typed(total: str, integers: str) -> Document:
    """A row's total can need a wider type than the total of all rows, which is MongoDB's."""
    is_int = [
        has_type(total, "long"),
        {"$eq": [integers, ONLY_INTS]},
        {"$gte": [total, -(2**31)]},
        {"$lt": [total, 2**31]},
    ]
    has_lost_digits = [{"$eq": [integers, LONGS_AS_DOUBLES]}, {"$lt": [{"$abs": total}, 2.0**64]}]
    refusal = {"$toInt": {"$concat": [UNCOUNTED, {"$type": total}]}}
    cases = [
        {"case": {"$and": is_int}, "then": {"$toInt": total}},
        {"case": {"$and": has_lost_digits}, "then": refusal},
    ]
    return {"$switch": {"branches": cases, "default": total}}
