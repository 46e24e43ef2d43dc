"""The part of JavaScript that pipelines are written in, which includes JSON, as a syntax tree."""

import re
from functools import cache

from lark import Lark, ParseTree, Token, UnexpectedCharacters, UnexpectedToken

from truetally.core.errors import InvalidPipeline

# MongoDB's own limit for a stored document.
MAX_NESTING = 100

_GRAMMAR = r"""
    start: (_USE ";"?)? (declaration ";"?)* (declaration | value) ";"?
    declaration: ("const" | "let" | "var") NAME "=" value

    ?value: product ((PLUS | MINUS) product)*
    ?product: signed ((TIMES | DIVIDED) signed)*
    ?signed: (PLUS | MINUS)? operand
    ?operand: object | array | chain | STRING | NUMBER | REGEX | "(" value ")"

    object: "{" (field ("," field)* ","?)? "}"
    field: (NAME | STRING | NUMBER) ":" value
    array: "[" _values? "]"
    chain: NEW? NAME ("." NAME | "[" STRING "]" | arguments)*
    arguments: "(" _values? ")"
    _values: value ("," value)* ","?

    _USE.2: /use([ \t]+[\w-]+|\(["'][\w-]+["']\))/
    NEW: "new"
    PLUS: "+"
    MINUS: "-"
    TIMES: "*"
    DIVIDED.2: /\/(?![*\/])/
    NAME: /(?!\d)[\w$]+/
    NUMBER: /0[xX][0-9a-fA-F]+/
        | /((0|[1-9][0-9]*(_[0-9]+)*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?/
    STRING: /"([^"\\\n]|\\[\s\S])*+"/ | /'([^'\\\n]|\\[\s\S])*+'/
        | /`([^`\\$]|\$(?!\{)|\\[\s\S])*+`/
    REGEX: /\/(?![*\/])([^\/\\\[\n]|\\.|\[([^\]\\\n]|\\.)*+\])++\/[a-z]*/

    MARKDOWN_FENCE.2: /```\w*/

    %ignore MARKDOWN_FENCE
    %ignore /[\s\ufeff]+/
    %ignore /\/\/[^\n]*/
    %ignore /\/\*[\s\S]*?\*\//
"""
_NESTING = {"{": 1, "[": 1, "(": 1, "}": -1, "]": -1, ")": -1}
_ESCAPE = re.compile(r"\\(u\{[0-9a-fA-F]{1,6}\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "0": "\0", "\n": ""}


def parse(text: str) -> ParseTree:
    parser = _grammar().parse_interactive(text)
    opened: list[Token] = []
    last = None
    try:
        for last in parser.iter_parse():
            if _NESTING.get(last) == 1:
                opened.append(last)
            elif _NESTING.get(last) == -1:
                del opened[-1:]
            if len(opened) > MAX_NESTING:
                raise fault(
                    last,
                    f"the text is nested more than {MAX_NESTING} levels deep. Split the deepest "
                    "expression over several $set stages.",
                )
        tree: ParseTree = parser.feed_eof(last)  # type: ignore[no-untyped-call]
    except UnexpectedCharacters as error:
        raise _unexpected(text, error.pos_in_stream or 0, set()) from None
    except UnexpectedToken as error:
        if error.token.type != "$END":
            raise _unexpected(text, error.token.start_pos, error.expected) from None
        if opened:
            raise fault(opened[-1], f"this {opened[-1]} is never closed. Close it.") from None
        raise InvalidPipeline(
            'The text ends with no pipeline. Write one as [{"$match": ...}, {"$group": ...}].'
        ) from None
    return tree


def unquoted(string: Token) -> str:
    def unescaped(found: re.Match[str]) -> str:
        code = found[1]
        if len(code) > 1:
            return chr(int(code[1:].strip("{}"), 16))
        if code in "ux123456789":
            raise ValueError(code)
        return _ESCAPED.get(code, code)

    try:
        # An escaped surrogate pair becomes its one character.
        return (
            _ESCAPE.sub(unescaped, string[1:-1]).encode("utf-16", "surrogatepass").decode("utf-16")
        )
    except ValueError:
        raise fault(string, r"this string has a bad escape. Write a backslash as \\.") from None


def fault(token: Token, problem: str) -> InvalidPipeline:
    return InvalidPipeline(f"Line {token.line}, column {token.column}: {problem}")


def _unexpected(text: str, position: int, expected: set[str]) -> InvalidPipeline:
    line, column = text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)
    found = text[position : position + 24].partition("\n")[0]
    if found[0] in "\u2018\u2019\u201c\u201d":
        remedy = "Use straight quotes."
    elif found[0] in "\"'`" and not expected:
        remedy = "Close the string on its line, and put no ${...} in it."
    elif found.startswith("/*"):
        remedy = "Close the comment with */."
    elif "COLON" in expected:
        remedy = "Put a colon after the field's name, and quotes around a name with a dot."
    elif "COMMA" in expected:
        remedy = "Check the commas and brackets before it."
    else:
        remedy = "Give one pipeline, as [{...}, {...}], with values in place of code."
    return InvalidPipeline(f"Line {line}, column {column}: cannot read {found!r}. {remedy}")


@cache
def _grammar() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", maybe_placeholders=False)
