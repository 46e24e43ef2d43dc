"""Reads the fields of a project document. Each refusal is a ValueError that names the field."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, StrictStr, TypeAdapter, ValidationError

from truetally.core.errors import InvalidSettings
from truetally.core.footprint import plain_number

# Other drivers may store 2 as 2.0 or as a decimal.
Integer = Annotated[int, Field(strict=True), BeforeValidator(plain_number)]
Whole = Annotated[Integer, Field(ge=0, lt=2**31)]
Positive = Annotated[Whole, Field(ge=1)]
# Strict, so that a set, which has no order, is refused.
type Array[T] = Annotated[
    tuple[T, ...],
    Field(strict=True),
    BeforeValidator(lambda it: tuple(it) if isinstance(it, list) else it),
]
# In order, without repeats.
Ids = Annotated[Array[StrictStr], AfterValidator(lambda ids: tuple(dict.fromkeys(ids)))]

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class Fields:
    """One object of the document. A missing or null field takes its default."""

    def __init__(self, source: object, path: str = "") -> None:
        if not isinstance(source, Mapping | None):
            raise ValueError(f"{path} must be an object, not {source!r:.40}")
        self.source: Mapping[str, Any] = source or {}
        self._path = path

    def get(self, name: str, default: Any = None) -> Any:
        value = self.source.get(name)
        return default if value is None else value

    def path_of(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def inside(self, name: str) -> Fields:
        return Fields(self.get(name), self.path_of(name))

    def read[Record: NamedTuple](self, record: type[Record], **given: Any) -> Record:
        """A record of the fields that it names, checked against their annotations."""
        found = {name: it for name in record._fields if (it := self.source.get(name)) is not None}
        checked: Record = self._checked(record, found | given)
        return checked

    def texts(self, name: str) -> tuple[str, ...]:
        return tuple(self._checked(Ids, self.get(name, []), name))

    def choice(self, name: str, choices: tuple[str, ...]) -> str:
        """The first choice is the default."""
        return str(self._checked(Literal[choices], self.get(name, choices[0]), name))

    def _checked(self, annotation: Any, value: Any, name: str | None = None) -> Any:
        try:
            return _adapter(annotation).validate_python(value)
        except ValidationError as error:
            first = error.errors()[0]
            name = name or str(first["loc"][0])
            wanted = first["msg"].removeprefix("Input should be ").removeprefix("Value error, ")
            raise self._refusal(name, wanted.replace("tuple", "array")) from None

    def _refusal(self, name: str, wanted: str) -> ValueError:
        return ValueError(f"{self.path_of(name)} must be {wanted}, not {self.get(name)!r:.40}")

    def by_id(self, name: str) -> dict[str, Mapping[str, Any]]:
        """The entries of an array, unread but for their ids."""
        entries = self.get(name, [])
        if isinstance(entries, list):
            index: dict[str, Mapping[str, Any]] = {
                it["id"]: it for it in entries if type(it) is dict and type(it.get("id")) is str
            }
            if len(index) == len(entries):
                return index
        raise ValueError(f"{name} must be an array of objects, each with its own text `id`")


class Entries[T]:
    """An array of the document by id. A request pays only for the entries that it reads."""

    def __init__(self, project: Fields, name: str, read: Callable[[Fields], T]) -> None:
        self._project = project
        self._name = name
        self._read = read
        self._known: dict[str, T] = {}

    @cached_property
    def raw(self) -> dict[str, Mapping[str, Any]]:
        try:
            return self._project.by_id(self._name)
        except ValueError as error:
            raise invalid_settings(error) from None

    def get(self, key: str) -> T | None:
        if key not in self._known and key in self.raw:
            try:
                self._known[key] = self._read(Fields(self.raw[key], f"{self._name}[{key!r:.40}]"))
            except ValueError as error:
                raise invalid_settings(error) from None
        return self._known.get(key)

    def values(self) -> list[T]:
        return [entry for key in self.raw if (entry := self.get(key)) is not None]

    def __contains__(self, key: object) -> bool:
        return key in self.raw

    def __iter__(self) -> Iterator[str]:
        return iter(self.raw)

    def __len__(self) -> int:
        return len(self.raw)


def invalid_settings(error: ValueError) -> InvalidSettings:
    return InvalidSettings(f"In the project's document, {error}. Correct it.")
