"""One Python file as a definition sees it: its syntax, and the names that each part reads.

Comments, docstrings and layout are left out, and so is whatever differs between Python versions.
"""

import ast
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from truetally.core.keys import digest

# A name and the attributes read from it, such as ("app", "rules", "limit").
Chain = tuple[str, ...]
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_WITHOUT_MEANING = frozenset({"ctx", "kind", "type_comment", "type_ignores"})
_ANNOTATIONS = frozenset({"annotation", "returns"})


class Import(NamedTuple):
    """Importing `module` binds `name` to `attribute` of it. Leading dots make it relative."""

    name: str
    module: str
    attribute: str | None = None
    binds_package: bool = False


class Reads(NamedTuple):
    """What some code reads. `changed` are the names that it also writes to, as a cache does."""

    chains: frozenset[Chain]
    imports: frozenset[Import] = frozenset()
    attributes: frozenset[str] = frozenset()
    strings: frozenset[str] = frozenset()
    changed: frozenset[str] = frozenset()


class Source:
    def __init__(self, text: str) -> None:
        self._tree = ast.parse(text)
        self._functions: defaultdict[int, list[Function]] = defaultdict(list)
        for node in ast.walk(self._tree):
            if isinstance(node, Function):
                first = [*getattr(node, "decorator_list", ()), node][0]
                self._functions[first.lineno].append(node)
        self.digest = _digest_of([self._tree])
        self._known: dict[CodeType, tuple[str, Reads] | None] = {}

    def function(self, code: CodeType) -> tuple[str, Reads] | None:
        """The digest of the function that was compiled to `code`, and what its body reads."""
        if code not in self._known:
            nodes = self._nodes_of(code)
            bodies = [part for it in nodes for part in _as_list(it.body)]
            self._known[code] = (_digest_of(nodes), _reads_of(bodies)) if nodes else None
        return self._known[code]

    def _nodes_of(self, code: CodeType) -> list[Function]:
        on_line = self._functions.get(code.co_firstlineno, [])
        named = [it for it in on_line if getattr(it, "name", "<lambda>") == code.co_name]
        # Lambdas can share a line. The innermost one that holds all the code is the last.
        holding: list[Function] = [
            it for it in named if isinstance(it, ast.Lambda) and _holds(it.body, code)
        ]
        return holding[-1:] or named

    def origin(self, name: str) -> Reads:
        """What the top-level statements that bind `name` read."""
        return _reads_of([it for it in self._tree.body if _binds(it, name)])


@lru_cache(maxsize=128)
def parse(text: str) -> Source | None:
    try:
        return Source(text) if text else None
    except SyntaxError, ValueError:  # the file is no longer the one that was imported
        return None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _holds(body: ast.expr, code: CodeType) -> bool:
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column
    ]
    return any(start <= first and last <= end for first, last in spans)


def _binds(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return statement.name == name
    return any(
        (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name)
        or any(it.name in (name, "*") for it in imports_of(node))
        for node in ast.walk(statement)
    )


def _digest_of(roots: Iterable[ast.AST]) -> str:
    """`ast.dump` prints the empty fields that each new Python adds, so it cannot be used."""
    words: list[str] = []
    queue = deque(roots)
    while queue:
        node = queue.popleft()
        words.append(type(node).__name__)
        for field, value in ast.iter_fields(node):
            if value is None or field in _WITHOUT_MEANING:
                continue
            for item in _as_list(value):
                if not isinstance(item, ast.AST):
                    words.append(f"{field}={item!a}")
                elif not _does_nothing(item):
                    words.append(f"{field}:")
                    queue.append(item)
    return digest("\n".join(words).encode())


def _does_nothing(node: ast.AST) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Pass)


def _reads_of(roots: Iterable[ast.AST]) -> Reads:
    chains: set[Chain] = set()
    imports: set[Import] = set()
    attributes: set[str] = set()
    strings: set[str] = set()
    changed: set[str] = set()
    stack = list(roots)
    while stack:
        node, path = stack.pop(), list[str]()
        while isinstance(node, ast.Attribute):
            path.insert(0, node.attr)
            node = node.value
        attributes.update(path)
        imports.update(imports_of(node))
        match node:
            case ast.Name(id=name, ctx=ast.Load()):
                chains.add((name, *path))
            case ast.Constant(value=str(text)):
                strings.add(text)
            case ast.Global(names=names):
                changed.update(names)
            case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
                changed.add(name)
        for field, value in ast.iter_fields(node):
            if field not in _ANNOTATIONS:
                stack += [it for it in _as_list(value) if isinstance(it, ast.AST)]
    return Reads(
        frozenset(chains),
        frozenset(imports),
        frozenset(attributes),
        frozenset(strings),
        frozenset(changed),
    )


def imports_of(node: ast.AST) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            yield Import(name, alias.name, binds_package=not alias.asname)
    elif isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        for alias in node.names:
            yield Import(alias.asname or alias.name, module, alias.name)
