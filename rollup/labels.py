"""$first and $last with no $sort, which pipelines use to carry a label such as a product's name.

MongoDB may then take any document's value. Where all of a group agree, there is one right answer,
so a label is kept as a set, and an answer that needs a set of several is left to MongoDB.
"""

from truetally.core.errors import UnsupportedPipeline
from truetally.rollup.pipelines import Document, Pipeline


def labels_in(group: Document) -> tuple[str, ...]:
    """The fields that are labels, if no $sort comes before this $group."""
    return tuple(
        field
        for field, it in group.items()
        if field != "_id" and isinstance(it, dict) and list(it) in (["$first"], ["$last"])
    )


def as_sets(group: Document, labels: tuple[str, ...]) -> tuple[Document, Pipeline]:
    """The $group with a set for each label, and the stage that takes the one value out of each."""
    sets, values = {}, {}
    for field in labels:
        [argument] = group[field].values()
        if isinstance(argument, list):
            raise UnsupportedPipeline(f"{field!r} gives its accumulator a list. Give it one value.")
        sets[field] = {"$addToSet": {"$ifNull": [argument, None]}}
        # It names the field so that the optimizer cannot evaluate it in advance.
        failure = {"$toInt": {"$concat": ["several values in an ", {"$type": f"${field}"}]}}
        values[field] = {"$cond": [has_several(field), failure, {"$first": f"${field}"}]}
    return group | sets, [{"$set": values}] if labels else []


def has_several(field: str) -> Document:
    return {"$gt": [{"$size": f"${field}"}, 1]}


def no_label(field: str) -> UnsupportedPipeline:
    return UnsupportedPipeline(
        f"{field!r} takes $first or $last with no $sort before it, of values that differ within a "
        "group, so MongoDB may return any of them. Add a $sort, or use $min or $max."
    )
