"""A caller's pipeline, checked and brought into one form."""

from collections.abc import Iterator, Mapping
from typing import Any

import bson
from bson.codec_options import CodecOptions, DatetimeConversion
from bson.errors import BSONError
from bson.raw_bson import RawBSONDocument

from truetally.core.errors import InvalidPipeline, UnsupportedPipeline

Document = dict[str, Any]
Pipeline = list[Document]

# Decodes every date, and leaves UUIDs as the bytes that they were sent as.
CODEC: CodecOptions[Document] = CodecOptions(datetime_conversion=DatetimeConversion.DATETIME_AUTO)
# Leaves inner documents as bytes, so that users' values reach rows exactly as they were stored.
RAW: CodecOptions[RawBSONDocument] = CodecOptions(
    document_class=RawBSONDocument,
    datetime_conversion=DatetimeConversion.DATETIME_MS,
    unicode_decode_error_handler="replace",
)

# What a rollup may be made from, or serve. Its rewritten pipelines must fit MongoDB's limits.
MAX_BYTES = 256 << 10
MAX_DEPTH = 64
MAX_STAGES = 100

_JOINS = ("$lookup", "$graphLookup", "$unionWith")
_NOT_READS = {
    "$out": "writes a collection",
    "$merge": "writes a collection",
    "$changeStream": "never ends",
}


def encode(pipeline: Any, codec: CodecOptions[Any] = CODEC) -> bytes:
    """The pipeline as MongoDB would receive it. Raises unless it is a pipeline that only reads."""
    if not isinstance(pipeline, list):
        raise InvalidPipeline(
            f"A pipeline is a list of stages, not {type(pipeline).__name__}. "
            'Write it as [{"$match": ...}, {"$group": ...}].'
        )
    for number, stage in enumerate(pipeline, 1):
        name = next(iter(stage)) if isinstance(stage, Mapping) and len(stage) == 1 else None
        if not isinstance(name, str) or not name.startswith("$"):
            raise InvalidPipeline(
                f"Stage {number} is not a stage. Give each as a document with one field, "
                'as in {"$match": ...}.'
            )
        if name in _NOT_READS:
            raise UnsupportedPipeline(
                f"Stage {number}, {name}, {_NOT_READS[name]}. Remove it, or run this pipeline "
                "with the driver's own aggregate."
            )
    try:
        return bson.encode({"pipeline": pipeline}, codec_options=codec)
    except RecursionError:
        raise _too_deep() from None
    except (BSONError, OverflowError, ValueError) as error:
        raise InvalidPipeline(
            f"The pipeline holds a value that MongoDB cannot take ({str(error)[:200]}). "
            "Use BSON types."
        ) from None


def decode(encoded: bytes) -> Pipeline:
    """A private copy. Raises InvalidPipeline past the limits."""
    if len(encoded) > MAX_BYTES:
        raise InvalidPipeline(
            f"The pipeline takes {len(encoded) >> 10:,} KiB, and a rollup's limit is "
            f"{MAX_BYTES >> 10} KiB. Shorten its lists of values."
        )
    try:
        pipeline: Pipeline = bson.decode(encoded, CODEC)["pipeline"]
    except BSONError, RecursionError:
        raise _too_deep() from None
    if len(pipeline) > MAX_STAGES:
        raise InvalidPipeline(
            f"The pipeline has {len(pipeline):,} stages, and a rollup's limit is {MAX_STAGES}. "
            "Merge or remove some."
        )
    check_depth(pipeline, MAX_DEPTH)
    return pipeline


def check_depth(pipeline: Pipeline, most: int) -> None:
    level: list[Any] = pipeline
    for _ in range(most):
        level = [child for parent in level for child in children(parent)]
        if not level:
            return
    raise _too_deep()


def other_sources(pipeline: Any) -> set[str]:
    """The collections that its stages name, at any depth. It need not be valid."""
    names, waiting = set(), [pipeline]
    while waiting:
        stages = waiting.pop()
        for stage in stages if isinstance(stages, list | tuple) else ():
            for name, argument in stage.items() if isinstance(stage, Mapping) else ():
                if name == "$unionWith" and isinstance(argument, str):
                    names.add(argument)
                elif name == "$facet" and isinstance(argument, Mapping):
                    waiting += argument.values()
                elif name in _JOINS and isinstance(argument, Mapping):
                    source = argument.get("from", argument.get("coll"))
                    names.update([source] if isinstance(source, str) else [])
                    waiting.append(argument.get("pipeline"))
    return names


def children(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        return iter(value.values())
    return iter(value if isinstance(value, list) else ())


def signature(value: Any) -> bytes:
    """Equal only for the same types, values and field order. Python's == takes 1 for True."""
    return bson.encode({"": value})


def _too_deep() -> InvalidPipeline:
    return InvalidPipeline(
        f"The pipeline is nested more than {MAX_DEPTH} levels deep, a rollup's limit. "
        "Split the deepest expression over several $set stages."
    )
