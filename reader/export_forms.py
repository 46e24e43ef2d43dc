"""Bundles as a tidy CSV table, or as JSON with their labels."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import orjson

from truetally.core.catalogue import Catalogue
from truetally.core.errors import InvalidSelection
from truetally.core.selection import Selection, scope_of
from truetally.reader.bundle import Bundle
from truetally.reader.history import Gap, Unreadable

COLUMNS = (
    "project",
    "observed_at",
    "as_of",
    "checkpoint_id",
    "metric",
    "scope",
    "scope_label",
    "lifecycle",
    "field",
    "value",
)

# Where a cell can start: spreadsheets in some locales also split at semicolons, tabs and line
# ends. They skip spaces and quotes there, and some read full-width signs as plain ones.
_FORMULA = re.compile(r"""(^|[;\t\r\n])([^\S\t\r\n]|")*+(?=[-+=@\uff0d\uff0b\uff1d\uff20])""")


def cell(value: object) -> object:
    """Numbers stay numbers. Text that a spreadsheet would run gets an apostrophe."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str):
        return _FORMULA.sub(lambda found: f"{found[1]}'{found[0][len(found[1]) :]}", value)
    return value


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, object]]:
    """Each plain value with its dotted path, in which a list's items are numbered from 0."""
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, f"{path}.{name}" if path else str(name))
    else:
        yield path, value


class ScopeNames:
    """Names "pair:M:S" after the labels of "member:M" and "stage:S", by their placeholders."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._kinds = {
            metric.pattern.partition(":")[2]: metric.kind
            for metric in catalogue.metrics.values()
            if metric.arity == 1
        }

    def name(self, selection: Selection, labels: Mapping[str, str]) -> str:
        if selection.scope in labels:
            return labels[selection.scope]
        with suppress(InvalidSelection):
            names = [labels.get(scope, it) for scope, it in self._parts(selection)]
            return " / ".join(names) if names else labels.get("", "")
        return ""

    def needed(self, selections: Iterable[Selection], labels: Mapping[str, str]) -> dict[str, str]:
        """The labels that name these selections or their arguments, and no others."""
        scopes = {""}
        for selection in {it.scope: it for it in selections}.values():
            scopes.add(selection.scope)
            with suppress(InvalidSelection):
                scopes.update(scope for scope, _ in self._parts(selection))
        return {scope: text for scope, text in labels.items() if scope in scopes}

    def _parts(self, selection: Selection) -> list[tuple[str, str]]:
        """Each argument, after the scope that it would have alone."""
        _, metric, arguments = self._catalogue.resolve(selection)
        kinds = (self._kinds.get(it, "") for it in metric.pattern.split(":")[1:])
        return [(scope_of(kind, [it]), it) for kind, it in zip(kinds, arguments, strict=True)]


class CsvForm:
    """One row for each value."""

    def __init__(self, catalogue: Catalogue, tenant: str) -> None:
        self._names = ScopeNames(catalogue)
        self._tenant = cell(tenant)

    def part(self, item: Bundle | Unreadable, labels: Mapping[str, str]) -> bytes:
        if isinstance(item, Bundle):
            return csv_rows(self._rows(item, labels))
        start = self._tenant, cell(item.observed_at), None, cell(item.checkpoint_id)
        return csv_rows([(*start, None, None, None, "Unavailable", "reason", item.reason)])

    def single(self, part: bytes) -> bytes:
        return self.series([part], [])

    def series(self, parts: list[bytes], gaps: list[Gap]) -> bytes:
        return for_excel(b"".join([csv_rows([COLUMNS]), *parts]))

    def _rows(self, bundle: Bundle, labels: Mapping[str, str]) -> Iterator[tuple[object, ...]]:
        start = self._tenant, bundle.observed_at, bundle.as_of, bundle.checkpoint_id
        for metric, scope, lifecycle, values in bundle.blocks:
            label = self._names.name(Selection(metric, scope), labels)
            block = (*start, metric, cell(scope), cell(label), lifecycle)
            for field, value in leaves(values):
                yield (*block, cell(field), cell(value))


def for_excel(table: bytes) -> bytes:
    """Excel takes a file for UTF-8 only after a byte order mark. Plain ASCII needs none."""
    return table if table.isascii() else codecs.BOM_UTF8 + table


def csv_rows(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


class JsonForm:
    """Bundles as a query gives them, with `project` and the `labels` of their scopes."""

    def __init__(self, catalogue: Catalogue, tenant: str) -> None:
        self._names = ScopeNames(catalogue)
        self._tenant = tenant

    def part(self, item: Bundle | Unreadable, labels: Mapping[str, str]) -> bytes:
        if isinstance(item, Unreadable):
            return item.to_json()
        names = {it.scope: self._names.name(Selection(*it[:2]), labels) for it in item.blocks}
        return item.to_json(project=self._tenant, labels=names)

    def single(self, part: bytes) -> bytes:
        return part + b"\n"

    def series(self, parts: list[bytes], gaps: list[Gap]) -> bytes:
        items, days = list(map(orjson.Fragment, parts)), [gap.to_dict() for gap in gaps]
        return self.single(orjson.dumps({"project": self._tenant, "items": items, "gaps": days}))
