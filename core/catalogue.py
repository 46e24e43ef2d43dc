"""A catalogue declares, once, everything that the engine knows about an application."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from truetally.core.access import Access, token_names_tenant
from truetally.core.breakdown import Breakdown
from truetally.core.callers import calls_under_way
from truetally.core.errors import InvalidCatalogue, InvalidCommand, InvalidSelection
from truetally.core.family import Family, View, check_name
from truetally.core.fingerprint import Fingerprints
from truetally.core.footprint import split_path, tree_of
from truetally.core.keys import digest, to_json
from truetally.core.selection import Selection, arguments_of
from truetally.core.tenant import NoTenant, Tenant

Stages = Sequence[Mapping[str, Any]]

_SURROGATE = re.compile(r"[\ud800-\udfff]")


class References(NamedTuple):
    """Things in the settings that documents name, each as a (noun, id), and operations delete.

    `of` gives those that a document names. `deleted` gives those that are gone or going, from
    the `fields` of the settings document. The hook refuses a write that adds a deleted one.
    """

    of: Callable[[Mapping[str, Any]], Iterable[tuple[str, str]]]
    deleted: Callable[[Mapping[str, Any]], Iterable[tuple[str, str]]]
    fields: Sequence[str]


@dataclass(frozen=True)
class Settings[S]:
    """One document per tenant, whose `_id` is the tenant id. A tenant without one is unknown.

    `parse` raises ValueError for a document that it cannot read. `hidden` gives the partitions
    that do not count. `labels` names scopes for people, and the tenant itself under "". The
    server runs `stages` on the document first.
    """

    collection: str
    parse: Callable[[dict[str, Any]], S]
    _: KW_ONLY
    hidden: Callable[[S], Iterable[object]] = lambda settings: ()
    deleted: Callable[[S], bool] = lambda settings: False
    labels: Callable[[S], Mapping[str, str]] = lambda settings: {}
    stages: Stages = ()
    references: References | None = None


class Metric(NamedTuple):
    """One family's view at one kind of scope."""

    family: Family
    pattern: str
    view: View

    @property
    def kind(self) -> str:
        return self.pattern.partition(":")[0]

    @property
    def arity(self) -> int:
        return self.pattern.count(":")


class Target(NamedTuple):
    """A selection that the catalogue can answer."""

    selection: Selection
    metric: Metric
    arguments: tuple[str, ...]


class Catalogue:
    """With no `tenant`, the whole collection is counted as one, whose id is "all".

    `partition` is the path of a field by which documents can be hidden, a whole value at once.
    `flags` are fleet-wide switches for views. `overview` chooses the blocks for a query that
    names none. `page` is a JavaScript module that draws the dashboard. `operations` maps kinds of
    fenced operation to the "module:name" of what recovers them.

    The server runs `stages` on each document before footprints and the partition are taken from
    it, and `convert` runs on each footprint before the classifiers. Nothing can be written
    through stages, so they imply `read_only`.
    """

    def __init__(
        self,
        name: str,
        *,
        collection: str,
        tenant: Tenant | None = None,
        families: Sequence[Family],
        settings: Settings[Any] | None = None,
        partition: str | None = None,
        authorize: Callable[[Access[Any]], bool] = token_names_tenant,
        flags: Sequence[str] = (),
        overview: Callable[[Any], Iterable[Selection]] | None = None,
        page: Path | None = None,
        operations: Mapping[str, str] | None = None,
        stages: Stages = (),
        convert: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        read_only: bool = False,
        breakdowns: Sequence[Breakdown] = (),
    ) -> None:
        for text in (name, *flags):
            check_name(text)
        if partition:
            split_path(partition)
        self.name = name
        self.collection = collection
        self.tenant = tenant or NoTenant()
        self.settings = settings
        self.partition = partition
        self.authorize = authorize
        self.flags = tuple(flags)
        self.page = page
        self.operations = dict(operations or {})
        self.stages = tuple(stages)
        self.convert = convert
        self.breakdowns = tuple(breakdowns)
        self.read_only = read_only or bool(stages or (settings and settings.stages))
        self.families = _by_name(families)
        self.stored = tuple(family for family in families if family.classify)
        self.tree = tree_of(path for family in self.stored for path in family.footprint)
        self.metrics = _metrics(families)
        self.made_by = calls_under_way()
        self._overview = overview
        self._fingerprints = Fingerprints([convert, *(it.classify for it in self.stored)])

    @cached_property
    def definitions(self) -> dict[str, str]:
        """By stored family, a digest of all that decides its counts."""
        place: tuple[object, ...] = (self.collection, self.tenant.declaration, self.partition)
        if self.stages or self.convert:
            place += (self._fingerprints.of(self.convert, self._fingerprints.of(self.stages)),)
        return {
            family.name: self._fingerprints.of(family.classify, family.tree, family.version, place)
            for family in self.stored
        }

    @cached_property
    def version(self) -> str:
        return digest(to_json([sorted(self.definitions.items()), sorted(self.metrics)]))

    def overview(self, settings: Any) -> list[Selection]:
        if self._overview:
            return list(self._overview(settings))
        return [Selection(*key) for key, metric in self.metrics.items() if not metric.arity]

    def require_writable(self) -> None:
        if self.read_only:
            raise InvalidCommand(
                f"The catalogue {self.name} only reads {self.collection}, whose documents are "
                "another program's. Make the change with that program, and it will be counted."
            )

    def resolve(self, selection: Selection) -> Target:
        name, scope = selection
        if not scope.isascii() and _SURROGATE.search(scope):
            raise InvalidSelection(f"The scope {scope!a:.80} is not valid Unicode. Correct it.")
        metric = self.metrics.get((name, scope.partition(":")[0]))
        if metric and len(arguments := arguments_of(scope, metric.arity)) == metric.arity:
            return Target(selection, metric, arguments)
        if name not in self.families:
            raise InvalidSelection(
                f"There is no metric {name!r:.80}. Choose from: {', '.join(self.families)}."
            )
        raise InvalidSelection(
            f"{name} has no scope {scope!r:.80}. "
            f"Choose from: {', '.join(self.families[name].views)}."
        )


def _by_name(families: Sequence[Family]) -> dict[str, Family]:
    named = {family.name: family for family in families}
    if not families or len(named) != len(families):
        raise InvalidCatalogue("A catalogue needs at least one family, each with its own name.")
    for family in families:
        for used in family.uses:
            if named.get(used.name) is not used:
                raise InvalidCatalogue(f"{family.name} uses {used.name}. Add that to `families`.")
    return named


def _metrics(families: Sequence[Family]) -> dict[tuple[str, str], Metric]:
    metrics = {}
    for family in families:
        for pattern, view in family.views.items():
            if not isinstance(view, View):
                view = View(view, meaning=view.__doc__ or "")
            metric = Metric(family, pattern, view)
            if (family.name, metric.kind) in metrics:
                raise InvalidCatalogue(f"{family.name} has two {metric.kind} scopes. Rename one.")
            metrics[family.name, metric.kind] = metric
    return metrics
