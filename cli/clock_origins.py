"""Finds a reading of the time that went into a catalogue before any check could watch.

It starts at the calls that made the catalogue, and follows each name in their arguments back to
the statements that gave it a value, through the author's functions, classes and modules.
"""

import ast
import importlib.util
import linecache
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from truetally.cli.clock_watch import is_clock
from truetally.core.callers import Call, is_authors
from truetally.core.catalogue import Catalogue
from truetally.core.syntax import Chain, Function, Import, imports_of

# Nothing that these arguments give is stored or remembered with an answer.
_MAY_READ_THE_TIME = frozenset({"authorize", "references"})
_FILLS_A_CONTAINER = frozenset({"add", "append", "extend", "insert", "setdefault", "update"})

Scope = ast.Module | ast.ClassDef | Function


class _Place(NamedTuple):
    """Where names are looked up: a module, and the scopes from the innermost to the module's."""

    namespace: dict[str, Any]
    scopes: tuple[Scope, ...]

    def inside(self, scope: Scope) -> _Place:
        return _Place(self.namespace, (scope, *self.scopes))


def earlier_clock_reads(catalogue: Catalogue) -> Iterator[str]:
    """Each with its place."""
    return _Trace(catalogue.made_by).reads()


class _Trace:
    def __init__(self, calls: list[Call]) -> None:
        self._package = calls[0].module.partition(".")[0]
        self._parse = cache(_parse)
        self._bindings = cache(_bindings)
        self._pending: list[tuple[ast.AST, _Place]] = []
        self._seen: set[object] = set()
        # A class's member counts once an attribute of its name is read, or the class is called.
        self._members: list[tuple[str, ast.AST, _Place]] = []
        self._attributes: set[str] = set()
        for call in calls:
            if module := self._module(call.module):
                self._start_at(call, module.scopes[0], module)

    def reads(self) -> Iterator[str]:
        while self._pending:
            yield from self._visit(*self._pending.pop())
            if not self._pending:
                for name, member, place in self._members:
                    if name in self._attributes:
                        self._follow([member], place)

    def _module(self, name: str) -> _Place | None:
        if not is_authors(name, self._package):
            return None
        namespace = getattr(sys.modules.get(name), "__dict__", {})
        tree = self._parse(str(namespace.get("__file__")))
        return _Place(namespace, (tree,)) if tree else None

    def _start_at(self, call: Call, node: ast.AST, place: _Place) -> None:
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == call.end:
            self._follow([*node.args, *node.keywords], place)
        for child in ast.iter_child_nodes(node):
            self._start_at(call, child, place.inside(child) if isinstance(child, Scope) else place)

    def _follow(self, nodes: Iterable[ast.AST], place: _Place) -> None:
        for node in nodes:
            if node not in self._seen:
                self._seen.add(node)
                self._pending.append((node, place))

    def _visit(self, node: ast.AST, place: _Place) -> Iterator[str]:
        if isinstance(node, ast.keyword) and node.arg in _MAY_READ_THE_TIME:
            return
        if isinstance(node, ast.ClassDef):
            self._follow([*node.bases, *node.decorator_list], place)
            for name, members in self._bindings(node).items():
                self._members += ((name, it, place.inside(node)) for it in members)
            return
        called = node.func if isinstance(node, ast.Call) else None
        if chain := _chain_of(called or node):
            self._attributes.update(chain[1:])
            for name in self._resolve(chain, place, is_called=called is not None):
                if is_clock(name, len(node.args) if isinstance(node, ast.Call) else None):
                    yield f"{name} at {place.namespace['__file__']}:{getattr(node, 'lineno', 0)}"
        elif isinstance(node, ast.Attribute):
            self._attributes.add(node.attr)
        if not chain or called:
            children = (it for it in ast.iter_child_nodes(node) if not (chain and it is called))
            self._follow(children, place.inside(node) if isinstance(node, Function) else place)

    def _resolve(self, chain: Chain, place: _Place, is_called: bool) -> Iterator[str]:
        """Follows what gave the name its value. Yields the full name of a library's."""
        for depth, scope in enumerate(place.scopes):
            bindings = self._bindings(scope)
            found = bindings.get(chain[0]) or bindings.get("*", [])
            home = _Place(place.namespace, place.scopes[depth:])
            for node in found:
                if imports := list(imports_of(node)):
                    for it in (it for it in imports if it.name in (chain[0], "*")):
                        yield from self._import(it, chain, home, is_called)
                    continue
                if isinstance(node, ast.ClassDef) and is_called and len(chain) == 1:
                    self._attributes.update(_set_when_called(self._bindings(node)))
                self._follow([node], home)
            if found:
                return

    def _import(self, it: Import, chain: Chain, place: _Place, is_called: bool) -> Iterator[str]:
        module = importlib.util.resolve_name(it.module, place.namespace.get("__package__"))
        first = (chain[0] if it.attribute == "*" else it.attribute,) if it.attribute else ()
        module, path = it.name if it.binds_package else module, (*first, *chain[1:])
        while path and f"{module}.{path[0]}" in sys.modules:
            module, path = f"{module}.{path[0]}", path[1:]
        yield ".".join([module, *path])
        if (home := self._module(module)) and path and (module, path, is_called) not in self._seen:
            self._seen.add((module, path, is_called))
            yield from self._resolve(path, home, is_called)


def _parse(file: str) -> ast.Module | None:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError, ValueError:  # the file is no longer the one that was imported
        return None


def _chain_of(node: ast.AST) -> Chain:
    if isinstance(node, ast.Attribute) and (owner := _chain_of(node.value)):
        return (*owner, node.attr)
    return (node.id,) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) else ()


def _set_when_called(members: dict[str, list[ast.AST]]) -> Iterator[str]:
    """Its fields and special methods."""
    for name, nodes in members.items():
        if name.startswith("__") or any(isinstance(it, ast.AnnAssign) for it in nodes):
            yield name


def _bindings(scope: Scope) -> dict[str, list[ast.AST]]:
    """By name, all that gives it a value in this scope, or adds to its value."""
    found: dict[str, list[ast.AST]] = {}
    pending = list(ast.iter_child_nodes(scope))
    while pending:
        node = pending.pop()
        for name, source in _bound_by(node):
            found.setdefault(name, []).append(source)
        if not isinstance(node, Scope):
            pending += ast.iter_child_nodes(node)
    return found


def _bound_by(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name, node
            declared = (it for it in ast.walk(node) if isinstance(it, ast.Global | ast.Nonlocal))
            yield from ((name, node) for it in declared for name in it.names)
        case ast.arg(arg=name):
            yield name, node
        case ast.Assign(targets=targets):
            yield from ((name, node) for it in targets for name in _roots(it))
        case ast.AnnAssign() | ast.AugAssign() | ast.NamedExpr():
            yield from ((name, node) for name in _roots(node.target))
        case ast.For() | ast.comprehension():
            yield from ((name, node.iter) for name in _roots(node.target))
        case ast.withitem(optional_vars=ast.expr() as target):
            yield from ((name, node) for name in _roots(target))
        case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _FILLS_A_CONTAINER:
            yield from ((name, node) for name in _roots(owner))
        case _:
            yield from ((it.name, node) for it in imports_of(node))


def _roots(target: ast.expr) -> Iterator[str]:
    """The names that an assignment to it changes: `limits` for `limits["a"].b`."""
    match target:
        case ast.Name(id=name):
            yield name
        case ast.Attribute(value=owner) | ast.Subscript(value=owner) | ast.Starred(value=owner):
            yield from _roots(owner)
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            yield from (name for it in parts for name in _roots(it))
