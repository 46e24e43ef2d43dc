"""MongoDB's own answer at a snapshot, and whether another is the same."""

import math
from collections import Counter
from decimal import Decimal

import bson
from bson import CodecOptions, DatetimeConversion, Decimal128, Timestamp

CODEC = CodecOptions(datetime_conversion=DatetimeConversion.DATETIME_AUTO)
TOLERANCE = Decimal("1e-12")


def own_answer(database, collection, pipeline, as_of):
    time = Timestamp(*map(int, as_of.split(".")))
    snapshot = {"level": "snapshot", "atClusterTime": time}
    return list(database[collection].aggregate(pipeline, readConcern=snapshot))


def is_same(answer, expected, *, is_ordered=False, has_twins=False, folds_case=False):
    """Sums must have the same type, and agree to 1e-12 of `size_<field>`, or exactly without one.

    Where equal values of different types or cases are merged, MongoDB keeps any one of them.
    """

    def form(value, name=""):
        if isinstance(value, dict):
            fields = ((key, it) for key, it in value.items() if not key.startswith("size_"))
            # MongoDB's optimizer may reorder a group's accumulators.
            collect = frozenset if "_id" in value else tuple
            return collect((key, form(it, key)) for key, it in fields)
        if name.startswith("sum"):
            return type(value).__name__
        if isinstance(value, list):
            is_set = name.startswith(("set", "f")) or name == "tags"
            forms = [form(it) for it in value]
            return frozenset(Counter(forms).items()) if is_set else ("list", *forms)
        if is_number(value) and (has_twins or exact(value).is_nan()) and name not in ("n", "count"):
            return "NaN" if exact(value).is_nan() else exact(value)
        if isinstance(value, str) and folds_case:
            value = value.lower()
        return bson.encode({"": value})

    def sums_agree(ours, theirs):
        for name, value in theirs.items():
            if name.startswith("sum") and not is_close(
                ours[name], value, theirs.get(f"size_{name}")
            ):
                return False
            is_facet = name.startswith("f") and isinstance(value, list)
            if is_facet and not all_agree(ours[name], value):
                return False
        return True

    def all_agree(ours, theirs):
        by_form = {form(it): it for it in ours}
        return all(sums_agree(by_form[form(it)], it) for it in theirs)

    collect = list if is_ordered else Counter
    if collect(map(form, answer)) != collect(map(form, expected)):
        return False
    return all_agree(answer, expected)


def with_sizes(stages):
    """The pipeline, also giving the sum of the magnitudes behind each sum or average."""
    changed = []
    for stage in stages:
        [(name, body)] = stage.items()
        if name == "$facet":
            body = {facet: with_sizes(it) for facet, it in body.items()}
        elif name == "$group":
            body = {**body, **sizes(body)}
        elif name == "$bucket":
            body = {**body, "output": {**body["output"], **sizes(body["output"])}}
        changed.append({name: body})
    return changed


def sizes(outputs):
    return {
        f"size_{name}": {operator: {"$cond": [{"$isNumber": [value]}, magnitude(value), None]}}
        for name, accumulator in outputs.items()
        if name.startswith("sum")
        for operator, value in accumulator.items()
    }


def magnitude(value):
    return {"$abs": {"$convert": {"input": value, "to": "decimal", "onError": 0}}}


def is_number(value):
    return isinstance(value, int | float | Decimal128) and not isinstance(value, bool)


def exact(number):
    return number.to_decimal() if isinstance(number, Decimal128) else Decimal(number)


def is_close(ours, theirs, size):
    if ours is None or isinstance(ours, int) or not exact(theirs).is_finite():
        return ours == theirs or (exact(ours).is_nan() and exact(theirs).is_nan())
    if size is None or not exact(ours).is_finite():
        return ours == theirs
    slack = Decimal(math.ulp(0)) if isinstance(ours, float) else 0
    return abs(exact(ours) - exact(theirs)) <= TOLERANCE * exact(size) + slack
