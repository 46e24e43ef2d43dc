"""Document ids that go back to the server exactly as they came.

Decoding loses the bytes of invalid text, and within an object also deprecated types, repeated
names and the order of a DBRef's fields. A query with such an id would miss its document.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import bson
from bson import CodecOptions, DBRef, Decimal128, ObjectId
from bson.raw_bson import RawBSONDocument

from truetally.core.footprint import CODEC

RAW: CodecOptions[Any] = CODEC.with_options(document_class=RawBSONDocument)


@dataclass(frozen=True)
class RawId:
    """`element` is the id as BSON: its type byte, then its value."""

    value: Any
    element: bytes


def survives_decoding(value: object) -> bool:
    """True only where that is certain from the decoded value alone."""
    if isinstance(value, str):
        return type(value) is str and "\\" not in value
    return not isinstance(value, dict | DBRef) and value is not None


def exact_id(document: bytes, value: Any) -> Any:
    """`value` is the decoded `_id` of the document, in which that is the only field."""
    if bson.encode({"_id": value}, codec_options=CODEC) == document:
        return value
    return RawId(value, document[4:5] + document[len(b"....._id\0") : -1])


def id_selector(ids: Sequence[Any]) -> Mapping[str, Any]:
    if not any(type(it) is RawId for it in ids):
        return {"_id": {"$in": ids}}
    elements = b"".join(
        it.element[:1] + b"%d\0" % index + it.element[1:]
        if type(it) is RawId
        else bson.encode({str(index): it}, codec_options=CODEC)[4:-1]
        for index, it in enumerate(ids)
    )
    return {"_id": RawBSONDocument(_document(b"\x04$in\0" + _document(elements)))}


def _document(elements: bytes) -> bytes:
    return (len(elements) + 5).to_bytes(4, "little") + elements + b"\0"


def key_of(value: Any) -> Hashable:
    """Equal for the ids that MongoDB takes for equal, such as 1 and 1.0, or that decode alike."""
    kind = type(value)
    if kind is str or kind is ObjectId or kind is int:
        key: Hashable = value
        return key
    if kind is RawId:
        return key_of(value.value)
    if isinstance(value, Decimal128):
        value = value.to_decimal()
        return ("NaN",) if value.is_nan() else value
    if isinstance(value, int | float) and kind is not bool:
        return value if value == value else ("NaN",)
    if isinstance(value, DBRef):
        value = value.as_doc()
    if isinstance(value, Mapping):
        return "object", *((name, key_of(it)) for name, it in value.items())
    if isinstance(value, list):
        return "array", *map(key_of, value)
    return bson.encode({"": value}, codec_options=CODEC)
