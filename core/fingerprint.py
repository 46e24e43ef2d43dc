"""A digest of what a classifier does, so that an edit rebuilds its family with no version to bump.

Starting from the classifier, it follows every name that the author's code reads, and covers:

- the syntax of each whole file that holds a function or a class reached in that way;
- the value of each name, which may have come from a file or the environment;
- for a value that cannot be read, such as a library's object, the statement that made it;
- the environment variables and the time zone, if that code reads them.

No path, module name or bytecode goes in, so it is the same on every machine and Python version.
"""

import enum
import importlib
import importlib.util
import inspect
import linecache
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from truetally.core.callers import is_authors
from truetally.core.describe import Description, stored_attributes
from truetally.core.keys import digest
from truetally.core.syntax import Chain, Import, Reads, Source, parse

Globals = dict[str, Any]

_READS_LOCAL_TIME = frozenset({"astimezone", "fromtimestamp", "localtime", "mktime", "timestamp"})
_FUNCTIONS = (FunctionType, staticmethod, classmethod)
_ADDED_MEMBERS = frozenset({"_abc_impl", "_is_protocol", "_is_runtime_protocol"})
_MISSING = object()


class Fingerprints:
    """Reads the classifiers' files at once, because a deployment may replace them later.

    `of` is called later, when the names below the catalogue exist and imports are safe.
    """

    def __init__(self, classifiers: list[object]) -> None:
        self._source = cache(_read_source)
        for classifier in classifiers:
            _Walk(classifier, self._source, sys.modules.get).facts()

    def of(self, classifier: object, *facts: object) -> str:
        found = _Walk(classifier, self._source, _import).facts()
        return digest(ascii((facts, sorted(found))).encode())


def _read_source(file: str) -> Source | None:
    linecache.checkcache(file)
    return parse("".join(linecache.getlines(file)))


def _import(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except Exception:  # the classifier meets the same error, and reports it for each document
        return None


class _Walk:
    def __init__(
        self,
        classifier: object,
        source: Callable[[str], Source | None],
        load: Callable[[str], ModuleType | None],
    ) -> None:
        self._classifier = classifier
        self._package = _package_of(classifier)
        self._source = source
        self._load = load
        self._facts: set[tuple[str, ...]] = set()
        self._steps: list[Callable[[], None]] = []
        self._done: set[object] = set()
        self._strings: set[str] = set()
        self._reads_environment = False

    def facts(self) -> set[tuple[str, ...]]:
        self._record(("classify",), self._classifier)
        while self._steps:
            self._steps.pop()()
        if self._reads_environment:
            # A variable's name may be passed through helpers, so any string could be one.
            for name in self._strings.intersection(os.environ):
                self._facts.add(("environment", name, os.environ[name]))
        return self._facts

    def is_authors(self, module: object) -> bool:
        return is_authors(module, self._package)

    def notice(self, value: object) -> None:
        if type(value) is str:
            self._strings.add(value)
        elif value is os.environ or value is os.getenv:
            self._reads_environment = True
        elif type(value) is FunctionType and value.__module__ == "django.utils.timezone":
            settings = _attribute(sys.modules.get("django.conf"), "settings")
            self._facts.add(("django", str(_attribute(settings, "TIME_ZONE", None))))

    def follow(self, code: FunctionType | type | ModuleType) -> str:
        if isinstance(code, FunctionType):
            return self._follow_function(code)
        if isinstance(code, type):
            self._once(code, partial(self._follow_class, code))
            return code.__qualname__
        self._once(code, partial(self._follow_module, code))
        return "module"

    def _once(self, key: object, step: Callable[[], None]) -> None:
        if key not in self._done:
            self._done.add(key)
            self._steps.append(step)

    def _record(self, place: tuple[str, ...], value: object) -> bool:
        description = Description(value, self)
        self._facts.add((*place, description.text))
        return description.is_complete

    def _take_file(self, file: object, namespace: Globals) -> Source | None:
        """Adds a whole file's syntax."""
        if not isinstance(file, str) or file == "<string>":
            return None
        linecache.lazycache(file, namespace)  # for a module inside a zip file
        source = self._source(file)
        if source:
            self._facts.add(("file", source.digest))
        return source

    def _follow_function(self, function: FunctionType) -> str:
        code, namespace = function.__code__, function.__globals__
        source = self._take_file(code.co_filename, namespace)
        identity, reads = (source and source.function(code)) or _from_bytecode(code)
        # A local variable may have the name of a global one.
        names = {name for it in _codes(code) for name in it.co_names}
        names.update(it.name for it in reads.imports)
        chains = frozenset(chain for chain in reads.chains if chain[0] in names)
        step = partial(self._follow_reads, identity, namespace, reads._replace(chains=chains))
        self._once((identity, id(namespace)), step)
        return identity

    def _follow_class(self, owner: type) -> None:
        namespace = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        self._take_file(namespace.get("__file__"), namespace)
        self._record((owner.__qualname__, "bases"), owner.__bases__)
        for name, member in vars(owner).items():
            if self._is_written(owner, name, member):
                self._record((owner.__qualname__, name), member)

    def _is_written(self, owner: type, name: str, member: Any) -> bool:
        """Leaves out what Python and libraries add to a class, which differs between versions."""
        function = inspect.unwrap(member) if type(member) in _FUNCTIONS else None
        if isinstance(function, FunctionType):
            home = function.__globals__
            is_generated = function.__code__.co_filename == "<string>" and "__file__" in home
            if is_generated or name.startswith("__annotate"):
                return False
            return home.get("__name__") in sys.modules and self.is_authors(home["__name__"])
        if issubclass(owner, enum.Enum):
            return name == "_member_map_" or type(member) is property
        return not (name.startswith("_") and name.endswith("_")) and name not in _ADDED_MEMBERS

    def _follow_module(self, module: ModuleType) -> None:
        """A module that is used whole, as by `getattr(rules, name)`."""
        namespace = vars(module)
        self._take_file(namespace.get("__file__"), namespace)
        for name, value in list(namespace.items()):
            if type(value) is not ModuleType:
                self._follow_global("module", namespace, (name,))

    def _follow_reads(self, place: str, namespace: Globals, reads: Reads) -> None:
        self._strings |= reads.strings
        if _READS_LOCAL_TIME & reads.attributes.union(chain[0] for chain in reads.chains):
            self._facts.add(("time zone", str(time.timezone), str(time.altzone)))
        for chain in reads.chains:
            imports = [it for it in reads.imports if it.name == chain[0]]
            for statement in imports:
                self._follow_import(place, namespace, statement, chain)
            if imports:
                continue
            if chain[0] in reads.changed:
                self._follow_origin(namespace, chain[0])
            else:
                self._follow_global(place, namespace, chain)

    def _follow_import(
        self, place: str, namespace: Globals, statement: Import, chain: Chain
    ) -> None:
        try:
            name = importlib.util.resolve_name(statement.module, namespace.get("__package__"))
        except ImportError:
            return
        module, path = self._load(name), chain[1:]
        if statement.binds_package:
            module = sys.modules.get(statement.name)
        elif statement.attribute:
            path = (chain[0] if statement.attribute == "*" else statement.attribute, *path)
            if hasattr(module, "__path__") and not hasattr(module, path[0]):
                self._load(f"{name}.{path[0]}")
        self._follow_chain((place, *chain), module, path, None)

    def _follow_global(self, place: str, namespace: Globals, chain: Chain) -> None:
        name = chain[0]
        if name.startswith("__") and name.endswith("__"):
            return
        if name in namespace:
            self._follow_chain((place, *chain), namespace[name], chain[1:], (namespace, name))
        elif name not in sys.modules["builtins"].__dict__:
            self._follow_origin(namespace, name)

    def _follow_chain(
        self, place: tuple[str, ...], value: Any, path: Chain, home: tuple[Globals, str] | None
    ) -> None:
        """Takes `config.limit` without the rest of `config`, which may differ between hosts."""
        for name in path:
            is_module = issubclass(type(value), ModuleType)
            if is_module and self.is_authors(value.__name__):
                home = vars(value), name
            if is_module or self._is_data(value, name):
                value = _attribute(value, name)
            else:
                break
        if (value is _MISSING or not self._record(place, value)) and home:
            self._follow_origin(*home)

    def _is_data(self, owner: object, name: str) -> bool:
        """Whether the attribute can stand for its owner. A method cannot."""
        kind = type(owner)
        if issubclass(kind, type | FunctionType):
            return False
        if self.is_authors(kind.__module__) or not hasattr(kind, "__getattr__"):
            return name in stored_attributes(owner)
        # A library's proxy, such as Django's settings.
        return not callable(_attribute(owner, name))

    def _follow_origin(self, namespace: Globals, name: str) -> None:
        def step() -> None:
            if source := self._take_file(namespace.get("__file__"), namespace):
                reads = source.origin(name)
                self._follow_reads(f"origin of {name}", namespace, reads)
                for statement in reads.imports:
                    if statement.name in (name, "*"):
                        self._follow_import("import", namespace, statement, (name,))

        self._once((name, id(namespace)), step)


def _attribute(owner: object, name: str, default: object = _MISSING) -> Any:
    try:
        return getattr(owner, name)
    except Exception:  # a proxy that is not set up raises its library's own error
        return default


def _package_of(classifier: Any) -> str:
    while isinstance(classifier, partial):
        classifier = classifier.func
    return str(getattr(classifier, "__module__", "")).partition(".")[0]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _from_bytecode(code: CodeType) -> tuple[str, Reads]:
    """For a function with no file, as one typed into an interpreter."""
    codes = list(_codes(code))
    names = frozenset(name for it in codes for name in it.co_names)
    constants = [
        sorted(map(ascii, constant)) if isinstance(constant, frozenset) else constant
        for it in codes
        for constant in it.co_consts
        if not isinstance(constant, CodeType)
    ]
    identity = digest(ascii(([(it.co_code, it.co_names) for it in codes], constants)).encode())
    strings = frozenset(it for it in constants if isinstance(it, str))
    chains = frozenset((name, attribute) for name in names for attribute in names)
    return identity, Reads(chains, attributes=names, strings=strings)
