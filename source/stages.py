"""A catalogue's own aggregation stages, which bring stored documents into the shape it counts.

Each stage must make a document's new shape from that document alone. Then only a change to the
document can change what it counts for, and the stream names every such change.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from truetally.core.catalogue import Catalogue
from truetally.core.errors import InvalidCatalogue, InvalidPipeline, UnsupportedPipeline
from truetally.core.footprint import Tree
from truetally.mongo.queries import Document
from truetally.rollup import pipelines
from truetally.rollup.conditions import tests_in
from truetally.rollup.expressions import (
    WHOLE_DOCUMENT,
    is_object,
    paths_in,
    top_field,
    volatile_part,
)

_ALLOWED = ("$set", "$addFields", "$project", "$unset", "$replaceWith", "$replaceRoot", "$match")


class Reshaping(NamedTuple):
    """`reads` are the stored paths that the stages depend on, or None for all."""

    stages: list[Document]
    reads: frozenset[str] | None


@lru_cache(maxsize=256)
def source_stages(catalogue: Catalogue, fields: frozenset[str] | None = None) -> Reshaping:
    """As much of the stages as these footprint fields, or all, need. `_id` and the tenant stay."""
    paths = {path for family in catalogue.stored for path in family.footprint}
    paths = {path for path in paths if fields is None or top_field(path) in fields}
    paths.update(filter(None, [catalogue.partition]))
    kept = ["_id", top_field(catalogue.tenant.path)]
    stages, needed = [], paths
    for stage in reversed(_normalised(catalogue.stages, kept)):
        [(name, argument)] = stage.items()
        if name in ("$set", "$project"):
            argument = {it: value for it, value in argument.items() if _is_in(it, {*needed, *kept})}
        if argument or name == "$replaceWith":
            stages.append({name: argument})
            needed = _needed_before(name, argument, needed)
    reads = None if WHOLE_DOCUMENT in needed else frozenset(needed)
    return Reshaping(stages[::-1], reads)


@lru_cache(maxsize=256)
def settings_stages(catalogue: Catalogue) -> list[Document]:
    stages = _normalised(catalogue.settings.stages if catalogue.settings else (), ["_id"])
    return [stage for stage in stages if any(stage.values())]


@lru_cache(maxsize=256)
def already_pruned(catalogue: Catalogue) -> frozenset[str]:
    """The arrays that the last stage builds from footprint fields alone, and that need no cut."""
    last = [{}, *source_stages(catalogue).stages][-1]
    fields = last.get("$project") or last.get("$set") or {}
    return frozenset(
        name for name, tree in catalogue.tree.items() if _builds_only(fields.get(name), tree)
    )


def _builds_only(expression: Any, tree: Tree) -> bool:
    match _mapping(expression) or expression:
        case {"$map": {"in": entry}} if is_object(entry):
            return all(tree.get(name) == {} for name in entry)
    return False


def _mapping(expression: Any) -> Document | None:
    """The $map of an expression that maps an array, and leaves any other value as it is."""
    match expression:
        case {"$cond": [{"$isArray": array}, {"$map": {"input": given}} as mapping, otherwise]}:
            return dict(mapping) if array == given == otherwise else None
    return None


def stored_array(catalogue: Catalogue, field: str) -> Any:
    """What the only stage maps this field from, entry by entry. None if it is made otherwise."""
    match source_stages(catalogue).stages:
        case [{"$project": fields}] | [{"$set": fields}]:
            if mapping := _mapping(fields.get(field)):
                return mapping["$map"]["input"]
    return None


def check_stages(catalogue: Catalogue) -> None:
    """Raises InvalidCatalogue for stages whose results could not be kept exact."""
    source_stages(catalogue)
    settings_stages(catalogue)


def _is_in(field: str, paths: Collection[str]) -> bool:
    return WHOLE_DOCUMENT in paths or top_field(field) in map(top_field, paths)


def _needed_before(name: str, argument: Any, after: set[str]) -> set[str]:
    if name == "$match":
        return after | {test.path for test in tests_in(argument)}
    if name == "$unset":
        return after
    read = set(paths_in(argument))
    if name == "$replaceWith":
        return read
    # A dotted or nested field is merged into what was there, and so depends on all of that.
    merged = {top_field(it) for it, value in argument.items() if "." in it or is_object(value)}
    replaced = {
        it for it, value in argument.items() if name == "$set" or not _is_flag(value)
    } - merged
    return read | merged | {path for path in after if top_field(path) not in replaced}


def _normalised(written: Sequence[Mapping[str, Any]], kept: list[str]) -> list[Document]:
    try:
        stages = pipelines.decode(pipelines.encode(list(written)))
    except (InvalidPipeline, UnsupportedPipeline) as error:
        raise InvalidCatalogue(f"The catalogue's stages cannot be used. {error}") from None
    return [_normal_stage(*next(iter(stage.items())), kept) for stage in stages]


def _normal_stage(name: str, argument: Any, kept: list[str]) -> Document:
    """One spelling for each kind of stage, which leaves the `kept` fields as they are."""
    _check(name, argument)
    if name == "$match":
        return {name: argument}
    if name in ("$replaceWith", "$replaceRoot"):
        root = argument["newRoot"] if name == "$replaceRoot" else argument
        return {"$replaceWith": {"$mergeObjects": [root, {it: f"${it}" for it in kept}]}}
    if name == "$unset":
        return _unset([argument] if isinstance(argument, str) else argument, kept)
    leaves = dict(_leaves(argument))
    if name == "$project" and all(_is_flag(it) and not it for it in leaves.values()):
        return _unset(list(leaves), kept)
    for path, value in leaves.items():
        if top_field(path) in kept and not (name == "$project" and _is_flag(value)):
            raise InvalidCatalogue(
                f"A {name} stage changes {path}, by which documents are found. Leave it as stored."
            )
    if name == "$project":
        others = {it: value for it, value in argument.items() if top_field(it) not in kept}
        return {name: {**others, **dict.fromkeys(kept, True)}}
    return {"$set": argument}


def _unset(paths: list[str], kept: list[str]) -> Document:
    return {"$unset": [path for path in paths if top_field(path) not in kept]}


def _check(name: str, argument: Any) -> None:
    if name not in _ALLOWED:
        raise InvalidCatalogue(
            f"{name} cannot be one of a catalogue's stages, since each document must be counted "
            f"by itself. Use {', '.join(_ALLOWED)}."
        )
    if part := volatile_part(argument):
        raise InvalidCatalogue(
            f"A {name} stage uses {part}, so its result can change while no document does. "
            "Use only the document's fields and constants."
        )
    if name == "$unset":
        paths = argument if isinstance(argument, list) else [argument]
        is_sound = all(isinstance(path, str) for path in paths)
    elif name == "$replaceRoot":
        is_sound = isinstance(argument, dict) and list(argument) == ["newRoot"]
    else:
        is_sound = isinstance(argument, dict) or name == "$replaceWith"
    if not is_sound:
        raise InvalidCatalogue(f"{name} cannot take {argument!r:.80}. See MongoDB's manual for it.")


def _leaves(fields: Document, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if is_object(value):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _is_flag(value: object) -> bool:
    """In a projection, a number or a boolean includes or excludes the field."""
    return isinstance(value, int | float)
