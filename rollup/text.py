"""A pipeline from Extended JSON, or as Compass and mongosh write it. Nothing is executed."""

import json
import math
import operator
import re
from datetime import UTC, datetime
from typing import Any, NamedTuple

from bson import DatetimeMS, json_util
from lark import ParseTree, Token

from truetally.core.errors import InvalidPipeline
from truetally.rollup import literals, pipelines, syntax
from truetally.rollup.pipelines import Document, Pipeline
from truetally.rollup.syntax import fault

MAX_TEXT_BYTES = 1 << 20

_CONSTANTS = {"true": True, "false": False, "null": None, "NaN": math.nan, "Infinity": math.inf}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
# These cannot change an answer.
_IGNORED_OPTIONS = {"allowDiskUse", "batchSize", "comment", "cursor", "hint", "maxTimeMS"}
_IGNORED_METHODS = {"toArray", "pretty"}

Node = ParseTree | Token


class Parsed(NamedTuple):
    pipeline: Pipeline
    collection: str | None  # if the text names one, as db.orders.aggregate(...) does


def parse_pipeline(text: str | bytes) -> Parsed:
    """Raises InvalidPipeline with the line, or UnsupportedPipeline for a stage that writes."""
    if len(text) > MAX_TEXT_BYTES:
        raise _too_long()
    if isinstance(text, bytes):
        text = _decoded(text)
    parsed = _Reading().script(syntax.parse(re.sub(r"\r\n?", "\n", text)))
    pipelines.encode(parsed.pipeline)
    # Variables can nest a value more deeply than its brackets do.
    pipelines.check_depth(parsed.pipeline, syntax.MAX_NESTING)
    return parsed


def format_pipeline(pipeline: Pipeline) -> str:
    """One line of ASCII that reads back with the same types, and as plainly as that allows."""
    relaxed = json_util.dumps(pipeline, json_options=json_util.RELAXED_JSON_OPTIONS)
    read_back = json.loads(relaxed, object_hook=literals.from_extended_json)
    if pipelines.signature(read_back) == pipelines.signature(pipeline):
        return relaxed
    return json_util.dumps(pipeline, json_options=json_util.CANONICAL_JSON_OPTIONS)


def counting(selector: Document) -> Pipeline:
    """The pipeline that drivers send for countDocuments."""
    return [{"$match": selector}, {"$group": {"_id": 1, "n": {"$sum": 1}}}]


class _Variable(NamedTuple):
    value: Any
    size: int


class _Step(NamedTuple):
    """A name in a chain such as db.orders.aggregate(...), with its arguments if it is called."""

    name: str
    token: Token
    arguments: list[Any] | None = None


class _Reading:
    def __init__(self) -> None:
        self._variables: dict[str, _Variable] = {}
        self._now = DatetimeMS(datetime.now(UTC))
        # With variables written out, since a few that repeat each other could fill any memory.
        self._size = 0

    def script(self, tree: ParseTree) -> Parsed:
        parts: list[Any] = tree.children
        *declarations, last = parts
        for declaration in declarations:
            name, node = declaration.children
            self._size = 0
            self._variables[name] = _Variable(self._value(node), self._size)
        self._size = 0
        if not isinstance(last, Token) and last.data == "declaration":
            last = last.children[1]
        if not isinstance(last, Token) and last.data == "chain" and last.children[0] == "db":
            return _command(self._steps(last.children))
        return Parsed(self._value(last), None)

    def _value(self, node: Node) -> Any:
        if isinstance(node, Token):
            return self._scalar(node)
        parts: list[Any] = node.children
        self._grow(1)
        match node.data:
            case "array" | "arguments":
                return [self._value(part) for part in parts]
            case "object":
                return self._object(parts)
            case "chain":
                return self._chain(parts)
            case "signed":
                number = _as_number(self._value(parts[1]), parts[0])
                return literals.negated(number) if parts[0] == "-" else number
            case _:
                return self._calculation(parts)

    def _scalar(self, token: Token) -> Any:
        self._grow(len(token))
        if token.type == "STRING":
            return syntax.unquoted(token)
        try:
            if token.type == "NUMBER":
                return literals.number(token)
            pattern, _, flags = token[1:].rpartition("/")
            return literals.regex(pattern, flags)
        except (ValueError, OverflowError) as error:
            raise fault(token, str(error)) from None

    def _object(self, fields: list[Any]) -> Any:
        document: Document = {}
        for field in fields:
            key, node = field.children
            self._grow(len(key))
            name = syntax.unquoted(key) if key.type == "STRING" else str(key)
            if name in document:
                raise fault(
                    key, f"{name[:60]!r} is given twice, so one would be lost. Join them into one."
                )
            document[name] = self._value(node)
        try:
            return literals.from_extended_json(document)
        except ValueError as error:
            raise fault(fields[0].children[0], str(error)) from None

    def _calculation(self, parts: list[Any]) -> int | float:
        """As in new Date(Date.now() - 7 * 86400000). JavaScript calculates with doubles."""
        result = float(_as_number(self._value(parts[0]), parts[1]))
        for sign, node in zip(parts[1::2], parts[2::2], strict=True):
            try:
                result = _ARITHMETIC[sign](result, _as_number(self._value(node), sign))
            except ZeroDivisionError:
                raise fault(sign, "this divides by zero. Write the value itself.") from None
        return int(result) if result.is_integer() and abs(result) < 1 << 53 else result

    def _chain(self, parts: list[Any]) -> Any:
        is_new = parts[0].type == "NEW"
        steps = self._steps(parts[is_new:])
        name, token, arguments = ".".join(it.name for it in steps), *steps[-1][1:]
        if any(step.arguments is not None for step in steps[:-1]):
            raise _not_a_value(token, f".{steps[-1].name}")
        if arguments is None and name in self._variables:
            self._grow(self._variables[name].size)
            return self._variables[name].value
        if arguments is None and name in _CONSTANTS:
            return _CONSTANTS[name]
        if name == "Date.now" and arguments == []:
            return int(self._now)
        if name not in literals.CONSTRUCTORS or arguments is None:
            raise _not_a_value(steps[0].token, name)
        if name == "Date" and not is_new:
            raise fault(token, "Date(...) gives text in mongosh. Write new Date(...) or ISODate.")
        if name in ("Date", "ISODate") and not arguments:
            arguments = [int(self._now)]
        try:
            return literals.construct(name, arguments)
        except ValueError as error:
            raise fault(token, str(error)) from None

    def _steps(self, parts: list[Any]) -> list[_Step]:
        steps: list[_Step] = []
        for part in parts:
            if isinstance(part, Token):
                name = syntax.unquoted(part) if part.type == "STRING" else str(part)
                steps.append(_Step(name, part))
            elif steps[-1].arguments is None:
                steps[-1] = steps[-1]._replace(arguments=self._value(part))
            else:
                raise _not_a_value(steps[-1].token, f"{steps[-1].name}(...)(...)")
        return steps

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > MAX_TEXT_BYTES:
            raise _too_long()


def _command(steps: list[_Step]) -> Parsed:
    while len(steps) > 1 and steps[-1].name in _IGNORED_METHODS:
        steps.pop()
    *path, (method, token, arguments) = steps
    match [(step.name, step.arguments) for step in path[1:]]:
        case [("getCollection" | "collection", [str(collection)])]:
            pass
        case names if names and all(called is None for _, called in names):
            collection = ".".join(name for name, _ in names)
        case _:
            collection = ""
    match method, arguments:
        case "aggregate", [list(pipeline), *options] if collection:
            _check_options(options, token)
            return Parsed(pipeline, collection)
        case "aggregate", list(stages) if collection:
            return Parsed(stages, collection)
        case "countDocuments", list(given) if collection:
            _check_options(given[1:], token)
            return Parsed(counting(given[0] if given else {}), collection)
    raise fault(token, "this is no pipeline. Write db.orders.aggregate([...]), or the list alone.")


def _check_options(arguments: list[Any], token: Token) -> None:
    for options in arguments:
        if not isinstance(options, dict):
            raise fault(token, "only options may follow the pipeline. Put all stages in one list.")
        if unknown := sorted(set(options) - _IGNORED_OPTIONS):
            raise fault(token, f"the option {unknown[0][:60]!r} is not supported. Remove it.")


def _as_number(value: Any, sign: Token) -> int | float:
    if isinstance(value, datetime | DatetimeMS) and sign != "+":
        return literals.milliseconds(value)
    if type(value) not in (int, float):
        raise fault(sign, f"{sign} works only on plain numbers here. Write the value itself.")
    number: int | float = value
    return number


def _decoded(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidPipeline(f"Line {line}: this is not UTF-8 text. Save it as UTF-8.") from None


def _not_a_value(token: Token, name: str) -> InvalidPipeline:
    return fault(
        token,
        f"{name[:60]} is not a value, and no code is run. Write the value itself: text and "
        '"$fields" in quotes, a date as ISODate("2026-03-01"), or true, false or null.',
    )


def _too_long() -> InvalidPipeline:
    return InvalidPipeline(
        f"The text is over {MAX_TEXT_BYTES >> 20} MiB, the limit for a pipeline. Check that it "
        "is the right file, or shorten its lists of values."
    )
