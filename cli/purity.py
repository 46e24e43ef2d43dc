"""Checks that a catalogue's code depends on nothing but what it is given. It needs no server."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, time
from itertools import combinations_with_replacement
from typing import NamedTuple

import bson

from truetally.cli.clock_origins import earlier_clock_reads
from truetally.cli.clock_watch import clock_reads
from truetally.core.catalogue import Catalogue
from truetally.core.classifier import run_classifier
from truetally.core.errors import StatisticsUnavailable
from truetally.core.family import Family, utc_now
from truetally.core.footprint import CLASSIFIER_CODEC, prune, value_at, with_value_at
from truetally.core.keys import Buckets, add_buckets
from truetally.core.render import Renderer
from truetally.core.selection import Selection
from truetally.mongo.queries import Document

Rows = defaultdict[tuple[str, str], Buckets]


class Findings(NamedTuple):
    """`timed` names the families whose views read `context.now`."""

    tenants: list[str]
    timed: set[str]


def check_purity(
    catalogue: Catalogue,
    samples: Sequence[Document],
    settings: Sequence[Document],
    selections: Sequence[Selection],
) -> Findings:
    """Raises AssertionError for the first classifier or view that is not pure."""
    rows: defaultdict[str, Rows] = defaultdict(lambda: defaultdict(dict))
    for sample in samples:
        own = rows[_tenant_of(catalogue, sample)]
        for family in catalogue.stored:
            for row, bucket, amount in _checked_counts(catalogue, family, sample):
                add_buckets(own[family.name, row], {bucket: amount})
    documents = {catalogue.tenant.of(it.get("_id")): it for it in settings}
    timed: set[str] = set()
    for tenant in rows:
        parsed = _checked_settings(catalogue, tenant, documents.get(tenant))
        timed.update(_check_views(catalogue, parsed, rows[tenant], selections))
    for place in earlier_clock_reads(catalogue):
        raise _reads_the_clock("The catalogue's code", place)
    return Findings(sorted(rows), timed)


def _tenant_of(catalogue: Catalogue, sample: Document) -> str:
    declared = catalogue.tenant
    tenant = declared.of(value_at(sample, declared.path))
    if tenant is None:
        raise AssertionError(
            f"sample {sample['_id']} has no {declared.type.__name__} at {declared.path}."
        )
    return tenant


def _checked_counts(
    catalogue: Catalogue, family: Family, sample: Document
) -> Sequence[tuple[str, str, int]]:
    where, whole = f"sample {sample['_id']}", bson.decode(bson.encode(sample), CLASSIFIER_CODEC)
    if catalogue.convert:
        with _without_clocks("`convert`"):
            whole = catalogue.convert(whole)
    footprint = prune(whole, family.tree) if family.tree else {}
    untouched = repr(footprint)
    with _without_clocks(f"The classifier of {family.name}"):
        first, second, unpruned = (
            run_classifier(family, it) for it in (footprint, footprint, whole)
        )
    if repr(footprint) != untouched:
        raise AssertionError(f"{family.name} changes the document that it is given.")
    if first.counts != second.counts:
        raise AssertionError(f"{family.name} counts {where} differently each time.")
    if first.counts != unpruned.counts:
        raise AssertionError(f"{family.name} reads a field of {where} outside its footprint.")
    if first.fault is not None:
        raise AssertionError(f"{family.name} cannot classify {where}: {first.fault}")
    _check_days_and_amounts(family, footprint, where)
    return first.counts


def _check_days_and_amounts(family: Family, footprint: Document, where: str) -> None:
    def total(path: str, *values: object) -> dict[tuple[str, str], int]:
        sums = Counter[tuple[str, str]]()
        for value in values:
            outcome = run_classifier(family, with_value_at(footprint, path, value))
            for row, bucket, amount in outcome.counts:
                sums[row, bucket] += amount
        return {key: amount for key, amount in sums.items() if amount}

    for path in family.days:
        if isinstance(moment := value_at(footprint, path), datetime):
            times = (time.min, moment.time(), time.max)
            first, *later = (total(path, datetime.combine(moment, it)) for it in times)
            if any(it != first for it in later):
                raise AssertionError(
                    f"{family.name} reads more than the day of {path} in {where}. "
                    "Take it out of `days`."
                )
    for path in family.amounts:
        if type(amount := value_at(footprint, path)) is int and amount >= 0:
            pairs = combinations_with_replacement((1, amount, 10**12), 2)
            if any(total(path, a, b) != total(path, a + b, 0) for a, b in pairs):
                raise AssertionError(
                    f"{family.name} does more with {path} in {where} than give it as an amount. "
                    "Take it out of `amounts`."
                )


def _checked_settings(catalogue: Catalogue, tenant: str, document: Document | None) -> object:
    declared = catalogue.settings
    if declared is None:
        return None
    if document is None:
        raise AssertionError(f"Give `settings` a document whose _id is {tenant}.")
    with _without_clocks("The code that reads the settings"):
        parsed = declared.parse(document)
        list(declared.hidden(parsed))
        declared.deleted(parsed)
    return parsed


def _check_views(
    catalogue: Catalogue, settings: object, rows: Rows, selections: Sequence[Selection]
) -> Iterator[str]:
    """Yields the families that read `context.now`."""
    now = utc_now()
    for flags in {frozenset[str](), frozenset(catalogue.flags)}:
        with _without_clocks("A view's `scopes`"):
            listed = Renderer(settings, flags, rows.__getitem__, now=now).selections(catalogue)
        for selection in (*selections, *listed):
            renderer = Renderer(settings, flags, rows.__getitem__, now=now)
            with _without_clocks(f"The view {selection}"), suppress(StatisticsUnavailable):
                renderer.values(catalogue.resolve(selection))
            if renderer.has_read_clock:
                yield selection.metric


@contextmanager
def _without_clocks(culprit: str) -> Iterator[None]:
    with clock_reads() as reads:
        yield
    if reads:
        raise _reads_the_clock(culprit, reads[0])


def _reads_the_clock(culprit: str, place: str) -> AssertionError:
    return AssertionError(
        f"{culprit} reads the clock, so its answers would go stale: {place}. "
        "Keep dates in the buckets, and compare them with `context.now` in a view."
    )
