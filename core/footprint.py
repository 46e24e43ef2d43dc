"""The part of a document that a family reads.

`prune` and `source.footprints.pruned` are twins, one for Python and one for the server. Both keep
a value of an unexpected shape as it is, so that a classifier can refuse it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from bson import CodecOptions, DBRef, Decimal128, Int64
from bson.codec_options import DatetimeConversion, TypeDecoder, TypeRegistry

from truetally.core.errors import InvalidCatalogue
from truetally.core.numbers import plain_number as plain_number

# An empty subtree means the whole value.
Tree = dict[str, "Tree"]

# Decodes anything that BSON can hold, and keeps the UUID subtypes apart.
CODEC: CodecOptions[dict[str, Any]] = CodecOptions(
    datetime_conversion=DatetimeConversion.DATETIME_AUTO,
    unicode_decode_error_handler="backslashreplace",
)


def split_path(path: str) -> list[str]:
    names = path.split(".")
    if any(not name or name.startswith("$") or "\0" in name for name in names):
        raise InvalidCatalogue(f"{path!r} is not a field path. Write it like 'total.cents'.")
    return names


def tree_of(paths: Iterable[str]) -> Tree:
    tree: Tree = {}
    whole: set[tuple[str, ...]] = set()
    for names in sorted(map(split_path, paths)):
        if not any(tuple(names[:length]) in whole for length in range(1, len(names))):
            whole.add(tuple(names))
            node = tree
            for name in names:
                node = node.setdefault(name, {})
    return tree


def prune(value: Any, tree: Tree) -> Any:
    if tree and isinstance(value, list):
        return [_prune_object(item, tree) for item in value]
    return _prune_object(value, tree) if tree else value


def _prune_object(value: Any, tree: Tree) -> Any:
    if isinstance(value, DBRef):
        value = value.as_doc()
    if not isinstance(value, dict):
        return value
    return {name: prune(value[name], below) for name, below in tree.items() if name in value}


def value_at(document: Any, path: str) -> Any:
    for name in path.split("."):
        if isinstance(document, DBRef):
            document = document.as_doc()
        document = document.get(name) if isinstance(document, Mapping) else None
    return document


def with_value_at(document: Mapping[str, Any], path: str, value: Any) -> dict[str, Any]:
    """A copy. Every name on the way to the last must hold an object."""
    name, _, rest = path.partition(".")
    return {**document, name: with_value_at(document[name], rest, value) if rest else value}


class _NumberDecoder(TypeDecoder):
    def __init__(self, number_type: type) -> None:
        self._number_type = number_type

    @property
    def bson_type(self) -> type:
        return self._number_type

    def transform_bson(self, value: Any) -> Any:
        return plain_number(value)


CLASSIFIER_CODEC = CODEC.with_options(
    type_registry=TypeRegistry([_NumberDecoder(kind) for kind in (float, Int64, Decimal128)])
)
