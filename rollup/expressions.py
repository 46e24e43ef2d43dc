"""What an aggregation expression reads. Nothing here evaluates one."""

from collections.abc import Callable, Iterator
from typing import Any

from truetally.rollup.pipelines import Document, children

WHOLE_DOCUMENT = ""
# `cut` keeps whole what lies deeper, because each level doubles its expression.
CUT_DEPTH = 4

_ROOTS = ("$$ROOT", "$$CURRENT")
# With any of these, one document can give different results at different times.
_VOLATILE_OPERATORS = {
    "$rand",
    "$sampleRate",
    "$function",
    "$accumulator",
    "$where",
    "$meta",
    "$createUUID",
    "$createObjectId",
    "$currentDate",
}
_VOLATILE_VARIABLES = {"$$NOW", "$$CLUSTER_TIME", "$$USER_ROLES", "$$SEARCH_META"}


def path_of(expression: Any) -> str | None:
    """The field path that the expression is, if it is one."""
    if not isinstance(expression, str) or not expression.startswith("$"):
        return None
    head, _, rest = expression.partition(".")
    if head in _ROOTS:
        return rest
    return None if head.startswith("$$") or head == "$" else expression[1:]


def paths_in(expression: Any) -> Iterator[str]:
    """Every path that it may read."""
    if (path := path_of(expression)) is not None:
        yield path
    elif not is_literal(expression):
        if isinstance(expression, dict) and _reads_root_implicitly(expression):
            yield WHOLE_DOCUMENT
        for child in children(expression):
            yield from paths_in(child)


def replace_paths(expression: Any, replacement: Callable[[str], Any]) -> Any:
    """A copy in which each field path has become `replacement(path)`."""
    if (path := path_of(expression)) is not None:
        return replacement(path)
    if isinstance(expression, list):
        return [replace_paths(item, replacement) for item in expression]
    if isinstance(expression, dict) and not is_literal(expression):
        return {name: replace_paths(item, replacement) for name, item in expression.items()}
    return expression


def volatile_part(value: Any) -> str | None:
    """The first operator or variable in it that does not depend on the document alone."""
    if isinstance(value, str):
        head = value.partition(".")[0]
        return head if head in _VOLATILE_VARIABLES else None
    if is_literal(value):
        return None
    if isinstance(value, dict):
        if found := _VOLATILE_OPERATORS.intersection(value):
            return min(found)
        variables = value.get("vars")
        if value.get("as") == "CURRENT" or (isinstance(variables, dict) and "CURRENT" in variables):
            return "a variable named CURRENT"
    return next(filter(None, map(volatile_part, children(value))), None)


def is_literal(expression: Any) -> bool:
    return isinstance(expression, dict) and ("$literal" in expression or "$const" in expression)


def is_object(expression: Any) -> bool:
    """It is written as {name: expression, ...}."""
    return (
        isinstance(expression, dict)
        and bool(expression)
        and not any(name.startswith("$") for name in expression)
    )


def is_within(path: str, parent: str) -> bool:
    return parent == WHOLE_DOCUMENT or path == parent or path.startswith(parent + ".")


def overlaps(path: str, other: str) -> bool:
    return is_within(path, other) or is_within(other, path)


def top_field(path: str) -> str:
    return path.partition(".")[0]


def is_plain_path(path: Any) -> bool:
    """Filters and expressions read it alike. To a filter, a number can be a place in an array."""
    if not isinstance(path, str) or "\0" in path:
        return False
    names = path.split(".")
    is_named = all(name and not name.startswith("$") for name in names)
    return is_named and not any(name.isdigit() for name in names[1:])


def has_type(expression: Any, name: str) -> Document:
    return {"$eq": [{"$type": expression}, name]}


def failing_on_array(path: str, otherwise: Any) -> Document:
    """Leaves a document that has an array at the path uncounted."""
    return {"$cond": [{"$isArray": f"${path}"}, {"$toInt": {"$type": f"${path}"}}, otherwise]}


def cut(path: str) -> Any:
    """The path's top-level field, less all that a filter on the path cannot see.

    Neither "$a.x" nor a projection will do: one drops the elements that lack x, which
    {"a.x": null} matches, and the other drops a scalar that stands where an object should.
    """
    first, *rest = path.split(".")
    return _cut(f"${first}", rest[: CUT_DEPTH - 1])


def _cut(value: str, names: list[str]) -> Any:
    if not names:
        return value

    def narrowed(parent: str, otherwise: Any) -> Document:
        inner = {names[0]: _cut(f"{parent}.{names[0]}", names[1:])}
        return {"$cond": [has_type(parent, "object"), inner, otherwise]}

    elements = {"$map": {"input": value, "in": narrowed("$$this", "$$this")}}
    return narrowed(value, {"$cond": [{"$isArray": value}, elements, value]})


def nested(path: str, leaf: Any) -> Any:
    """What `cut(path)` gives for a document that holds `leaf` there, under no array."""
    for name in reversed(path.split(".")[1:]):
        leaf = {name: leaf}
    return leaf


def _reads_root_implicitly(expression: Document) -> bool:
    if "$getField" not in expression:
        return False
    arguments = expression["$getField"]
    return not (isinstance(arguments, dict) and "input" in arguments)
