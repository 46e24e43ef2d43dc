"""What a view reads, what it may return, and whose fault its errors are."""

import math
from collections import Counter, namedtuple
from datetime import date, datetime

import pytest
from bson import ObjectId

from truetally.core import (
    Catalogue,
    Family,
    InvalidCatalogue,
    InvalidSelection,
    Selection,
    Settings,
    StatisticsUnavailable,
    View,
)
from truetally.core.keys import encode_key
from truetally.core.render import Renderer
from truetally.source.settings import parsed

ID = ObjectId("ab" * 12)


def target(view, pattern="all", scope="all"):
    family = Family("f", classify=list, views={pattern: view})
    return Catalogue("c", collection="c", families=[family]).resolve(Selection("f", scope))


def renderer(buckets=(), **options):
    row = {encode_key(key): amount for key, amount in buckets}
    return Renderer(None, frozenset(), lambda key: row, **options)


def render(view, *buckets):
    return renderer(buckets).values(target(view))


@pytest.mark.parametrize("part", ["x", 7, True, None, ID, date(2026, 3, 1), math.inf, math.nan])
def test_a_bucket_is_found_by_what_the_classifier_gave(part):
    def view(context):
        row = context.row()
        return {"found": [row[part], row[part,], row.get(part), part in row, row["other"]]}

    assert render(view, ((part,), 3)) == {"found": [3, 3, 3, True, 0]}


def test_true_does_not_find_one_nor_zero_false():
    def view(context):
        return {"found": [context.row()[it,] for it in (True, 1, False, 0)]}

    assert render(view, ((1,), 5), ((False,), 7)) == {"found": [0, 5, 7, 0]}


def test_the_start_of_a_longer_key_is_refused():
    with pytest.raises(InvalidCatalogue, match="only starts the key"):
        render(lambda context: {"n": context.row()["paid"]}, (("paid", "orders"), 1))


def test_keys_that_json_lacks_keep_their_own_names():
    parts = [math.nan, math.inf, -math.inf, None, 0.5, True]
    values = render(
        lambda context: {key: n for (key,), n in context.row().items()},
        *(((part,), n) for n, part in enumerate(parts, 1)),
    )
    assert values == {"NaN": 1, "Infinity": 2, "-Infinity": 3, "null": 4, "0.5": 5, "true": 6}


def test_records_ids_and_huge_sums_survive():
    values = {"rows": [namedtuple("Row", "id n")(ID, 2**70)], ID: Counter(a=1)}
    expected = {"rows": [{"id": str(ID), "n": 2**70}], str(ID): {"a": 1}}
    assert render(lambda context: values) == expected


@pytest.mark.parametrize(
    ("returned", "complaint"),
    [
        ([{"_id": "x", "count": 1}], "a list"),
        (7, "a int"),
        (None, "a NoneType"),
        ({"rows": (it for it in "a")}, "a generator"),
        ({"rows": {"a"}}, "a set"),
        ({("x",): 1}, "a tuple as a key"),
        ({1: 2, "1": 3}, "two keys"),
    ],
)
def test_what_json_would_garble_is_refused(returned, complaint):
    with pytest.raises(InvalidCatalogue, match=f"f@all returned {complaint}"):
        render(lambda context: returned)


def test_reading_the_clock_is_recorded_and_gives_one_time():
    noon = datetime(2026, 3, 1, 12)
    views = renderer(now=noon)
    views.values(target(lambda context: {}))
    assert not views.has_read_clock
    assert views.values(target(lambda context: {"at": context.now})) == {"at": noon}
    assert views.has_read_clock
    first, second = render(lambda context: {"at": [context.now, context.now]})["at"]
    assert first is second
    assert first.tzinfo is None


def unknown(context, day):
    raise StatisticsUnavailable()


@pytest.mark.parametrize(
    ("view", "scope", "error"),
    [
        (View(lambda context, day: {"n": int(day)}), "day:x", InvalidSelection),
        (View(lambda context, day: {"n": ObjectId(day)}), "day:x", InvalidSelection),
        (View(lambda context, day: {"n": {}[day]}), "day:x", InvalidSelection),
        (View(lambda context, day: {"n": day + 1}), "day:x", InvalidCatalogue),
        (
            View(lambda context, day: {"n": day + 1}, scopes=lambda it: []),
            "day:x",
            InvalidSelection,
        ),
        (View(lambda context, day: {}[day], scopes=lambda it: [[7]]), "day:7", InvalidCatalogue),
        (View(lambda context, day: {"n": context.row(day)}), "day:\ud800", InvalidSelection),
        (View(unknown), "day:x", StatisticsUnavailable),
    ],
)
def test_an_error_is_the_callers_only_if_the_argument_was_not_meant_to_work(view, scope, error):
    with pytest.raises(error):
        renderer().values(target(view, "day:DAY", scope))


def test_a_view_that_fails_on_a_row_not_yet_loaded_is_run_again():
    views = Renderer(None, frozenset(), lambda key: None)
    assert views.values(target(lambda context: {"n": 1 / context.row("a").total()})) == {}
    assert views.missing == {("f", '["a"]')}


class TimeLimit(Exception):
    pass


def once_interrupted(result):
    """As a signal handler's exception, which is no fault of the code that it passes through."""
    signals = [TimeLimit()]

    def work(_):
        if signals:
            raise signals.pop()
        return result

    return work


def test_a_signals_exception_in_a_view_reaches_the_caller_as_it_is():
    with pytest.raises(TimeLimit):
        render(once_interrupted({}))


def test_a_signals_exception_in_the_settings_code_is_no_fault_of_the_document():
    with pytest.raises(TimeLimit):
        parsed(Settings("teams", once_interrupted(None)), "t", {"_id": "t"})
