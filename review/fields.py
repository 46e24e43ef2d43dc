"""Reads the fields of a project document. Each refusal is a ValueError that names the field."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

from truetally.core.errors import InvalidSettings
from truetally.core.footprint import plain_number

T = TypeVar("T")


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

    def refusal(self, name: str, wanted: str) -> ValueError:
        return ValueError(f"{self.path_of(name)} must be {wanted}, not {self.get(name)!r:.40}")

    def inside(self, name: str) -> "Fields":
        return Fields(self.get(name), self.path_of(name))

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self.refusal(name, "true or false")
        return value

    def text(self, name: str) -> str | None:
        value = self.get(name)
        if not isinstance(value, str | None):
            raise self.refusal(name, "text")
        return value

    def texts(self, name: str) -> tuple[str, ...]:
        """In order, without repeats."""
        values = self.get(name, [])
        if not isinstance(values, list) or not all(isinstance(it, str) for it in values):
            raise self.refusal(name, "an array of ids")
        return tuple(dict.fromkeys(values))

    def choice(self, name: str, choices: Sequence[str]) -> str:
        """The first choice is the default."""
        value: str = self.get(name, choices[0])
        if value not in choices:
            raise self.refusal(name, f"one of {', '.join(choices)}")
        return value

    def whole(self, name: str, default: int, least: int = 1, most: int = 2**31 - 1) -> int:
        value = plain_number(self.get(name, default))
        if type(value) is not int or not least <= value <= most:
            raise self.refusal(name, f"a whole number from {least} to {most}")
        return value

    def fraction(self, name: str, default: tuple[int, int]) -> tuple[int, int]:
        value = self.get(name, default)
        parts = [plain_number(it) for it in value] if isinstance(value, list | tuple) else []
        if list(map(type, parts)) != [int, int] or not 0 <= parts[0] <= parts[1] or not parts[1]:
            raise self.refusal(name, "a fraction from 0 to 1, written like [1, 3]")
        return parts[0], parts[1]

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


class Entries(Generic[T]):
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
