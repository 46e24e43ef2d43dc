"""A time that was read before the check began, wherever the catalogue keeps it."""

import importlib
import sys

import pytest

from examples.orders import ORDERS
from truetally.cli.clock_origins import earlier_clock_reads
from truetally.review import CATALOGUE

START = """
import time
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from functools import cache, partial
from truetally.core import Catalogue, Count, Family

def late(limit, order):
    return [Count((order["at"] < limit,))]

def build(classify, **options):
    family = Family("f", footprint=["at"], classify=classify, views={"all": lambda it: {}})
    return Catalogue("c", collection="c", families=[family], **options)
"""
RULES = "from datetime import datetime as moment\nLIMIT = moment.now()\nFIXED = moment(2020, 1, 1)"


def using(statements, limit="X"):
    return f"{statements}\nMADE = build(lambda order: late({limit}, order))"


STALE = {
    "a constant": using("X = time.time()"),
    "through a function and a constant": using(
        "def ago(n): return datetime.now() - timedelta(n)\nA = ago(30)\nX = A - timedelta(5)"
    ),
    "a default argument": "def f(order, x=date.today()): return late(x, order)\nMADE = build(f)",
    "a closure": "def f():\n x = date.today()\n return lambda it: late(x, it)\nMADE = build(f())",
    "an argument": "def f(x): return lambda it: late(x, it)\nMADE = build(f(date.today()))",
    "a partial": "MADE = build(partial(late, datetime.now()))",
    "a local": "def app():\n x = date.today()\n return build(partial(late, x))\nMADE = app()",
    "a dict": using("X = {'a': (1, datetime.now())}", "X['a'][1]"),
    "an item set later": using("X = {}\nX['a'] = datetime.now()", "X['a']"),
    "a list filled in a loop": using("X = []\nfor it in [date.today()]: X.append(it)", "X[0]"),
    "a class": using("class X:\n at = datetime.now()", "X.at"),
    "a base class": using("class A:\n at = datetime.now()\nclass X(A): pass", "X.at"),
    "an instance": using("class A:\n def __init__(self): self.at = time.time()\nX = A()", "X.at"),
    "a default factory": using(
        "@dataclass\nclass A:\n at: date = field(default_factory=date.today)\nX = A()", "X.at"
    ),
    "a global set by a function": using("def load():\n global X\n X = time.time()\nload()"),
    "a cached function": using("@cache\ndef x(): return time.time()\nx()", "x()"),
    "text": using("X = time.strftime('%Y-%m')"),
    "an alias": using("from time import time as seconds\nX = seconds()"),
    "another module's name": using("from clock_rules import LIMIT as X"),
    "another module's attribute": using("import clock_rules", "clock_rules.LIMIT"),
    "a star import": using("from clock_rules import *", "LIMIT"),
    "a stage": "MADE = build(late, stages=[{'$match': {'at': {'$lt': datetime.now()}}}])",
}
SOUND = {
    "a fixed date": using("X = datetime(2020, 1, 1)\nY = time.gmtime(0)", "(X, Y)"),
    "a time that it never reads": using("STARTED = time.time()\nX = 1"),
    "another module's fixed date": using("import clock_rules", "clock_rules.FIXED"),
    "a model's other members": using(
        "class X:\n PAID = 1\n at = datetime.now()\n def save(self): return time.time()", "X.PAID"
    ),
    "a parameter of the same name": "limit = time.time()\nMADE = build(partial(late, 1))",
    "samples beside it": "def f():\n at = date.today()\n return build(late), at\nMADE, _ = f()",
    "the permission rule": "MADE = build(late, authorize=lambda access: time.time() > 0)",
}


@pytest.fixture
def reads_in(tmp_path, monkeypatch):
    def reads_in(code):
        (tmp_path / "clock_rules.py").write_text(RULES)
        (tmp_path / "clock_app.py").write_text(START + code)
        monkeypatch.syspath_prepend(tmp_path)
        return list(earlier_clock_reads(importlib.import_module("clock_app").MADE))

    yield reads_in
    for name in ("clock_app", "clock_rules"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("code", STALE.values(), ids=STALE)
def test_a_time_read_at_import_is_found_with_its_place(reads_in, tmp_path, code):
    [read] = reads_in(code)
    assert str(tmp_path / "clock_") in read


@pytest.mark.parametrize("code", SOUND.values(), ids=SOUND)
def test_a_time_that_no_count_depends_on_is_let_be(reads_in, code):
    assert reads_in(code) == []


@pytest.mark.parametrize("catalogue", [CATALOGUE, ORDERS], ids=["review", "orders"])
def test_our_own_catalogues_read_none(catalogue):
    assert list(earlier_clock_reads(catalogue)) == []
