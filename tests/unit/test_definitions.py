"""Which edits change a family's definition. Each case is a small application, imported afresh."""

import importlib
import itertools
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import truetally.review

CATALOGUE = """
from truetally.core import Catalogue, Count, Family, Tenant
FAMILY = Family("f", footprint=["n"], classify=classify, views={"all": lambda it: {}})
CATALOGUE = Catalogue("c", collection="c", tenant=Tenant("t"), families=[FAMILY])
"""
CALLS_RULE = "def classify(d): yield Count((rule(d),))\n"
IMPORTS_RULE = "from app.rules import rule\n" + CALLS_RULE
RULE = "def rule(d): return d['n'] > @1"


def case(main=IMPORTS_RULE, below="", **others):
    """`@1` is the text that the edit changes."""
    files = {name: textwrap.dedent(text) for name, text in others.items()}
    return {"main": textwrap.dedent(main) + CATALOGUE + below, **files}


def constant(imports, value, use="VALUE"):
    """The value is made in a module that holds none of the classifier's code."""
    return case(
        f"from app.values import VALUE\ndef classify(d): yield Count(({use},))\n",
        values=f"{imports}\nVALUE = {value}",
    )


EDITS = {
    "the classifier": case("def classify(d): yield Count((d['n'] > @1,))\n"),
    "an imported helper": case(rules=RULE),
    "a dotted import": case(
        "import app.rules\ndef classify(d): yield Count((app.rules.rule(d),))\n", rules=RULE
    ),
    "an import inside the function": case(
        "def classify(d):\n from app.rules import rule\n yield Count((rule(d),))\n", rules=RULE
    ),
    "a dotted import inside the function": case(
        "def classify(d):\n import app.rules\n yield Count((app.rules.rule(d),))\n", rules=RULE
    ),
    "a relative import inside the function": case(
        "def classify(d):\n from . import rules\n yield Count((rules.rule(d),))\n", rules=RULE
    ),
    "a module used whole": case(
        "from app import rules\ndef classify(d): yield Count((getattr(rules, d['n'])(d),))\n",
        rules=RULE,
    ),
    "a helper below the catalogue": case(CALLS_RULE, below=RULE),
    "an import below the catalogue": case(
        CALLS_RULE, below="from app.rules import rule", rules=RULE
    ),
    "an ObjectId": constant("from bson import ObjectId", "ObjectId('@1' * 24)"),
    "a Decimal128": constant("from bson import Decimal128", "Decimal128('@1')"),
    "a UUID": constant("import uuid", "uuid.UUID(int=@1)"),
    "a SimpleNamespace": constant("import types", "types.SimpleNamespace(n=@1)", "VALUE.n"),
    "a nested SimpleNamespace": constant("import types", "[types.SimpleNamespace(n=@1)]"),
    "an itemgetter": constant("import operator", "operator.itemgetter('n@1')", "VALUE(d)"),
    "a long regex": constant("import re", "re.compile('a' * 300 + '@1')"),
    "a bound regex": constant("import re", "re.compile('@1').match", "VALUE(d['n'])"),
    "a bound dict method": constant("", "{'a': @1}.get", "VALUE(d['n'])"),
    "a defaultdict": constant("import collections", "collections.defaultdict(lambda: @1)"),
    "a library's object": constant("import ipaddress", "ipaddress.ip_network('10.0.@1.0/24')"),
    "what a library's object is made from": case(
        """
        import string
        from app.values import TEXT
        TEMPLATE = string.Template(TEXT)
        def classify(d): yield Count((TEMPLATE.substitute(d),))
        """,
        values="TEXT = '$n@1'",
    ),
    "a private method": case(
        rules="""
        class Rule:
            def _limit(self): return @1
            def __call__(self, d): return d['n'] > self._limit()
        rule = Rule()
        """
    ),
    "a private class attribute": case(
        rules="""
        from app.values import LIMIT
        class Rule:
            _limit = LIMIT
            def __call__(self, d): return d['n'] > self._limit
        rule = Rule()
        """,
        values="LIMIT = @1",
    ),
    "a slot": case(
        "from app.values import rule\n" + CALLS_RULE,
        rules="""
        class Rule:
            __slots__ = ('limit',)
            def __init__(self, limit): self.limit = limit
            def __call__(self, d): return d['n'] > self.limit
        """,
        values="from app.rules import Rule\nrule = Rule(@1)",
    ),
    "a cached_property": case(
        rules="""
        from functools import cached_property
        from app.values import LIMIT
        class Rule:
            @cached_property
            def limit(self): return LIMIT
            def __call__(self, d): return d['n'] > self.limit
        rule = Rule()
        """,
        values="LIMIT = @1",
    ),
    "an enum": constant("import enum", "enum.Enum('State', {'PAID': @1})", "VALUE(d['n']).name"),
    "a decorator's body": case(
        "from app.rules import scaled\n@scaled\ndef classify(d): yield Count((d['n'],))\n",
        rules="""
        import functools
        def scaled(function):
            @functools.wraps(function)
            def wrapper(d): return function({'n': d['n'] * @1})
            return wrapper
        """,
    ),
    "a cached helper": case(rules="import functools\n@functools.cache\n" + RULE),
    "a singledispatch case in another module": case(
        "import app.values\n" + IMPORTS_RULE,
        rules="import functools\n@functools.singledispatch\ndef rule(d): return 0",
        values="from app.rules import rule\nrule.register(dict, lambda d: @1)",
    ),
    "a registry that is filled later": case(
        "RULES = []\ndef classify(d): yield Count(tuple(it(d) for it in RULES))\n",
        below="import app.rules",
        rules="from app.main import RULES\nRULES.append(lambda d: d['n'] > @1)",
    ),
    "the choice between lambdas on one line": case(
        "from app.values import classify\n",
        rules="BOTH = [0, lambda d: [], lambda d: [((), 1, ())]]",
        values="from app.rules import BOTH\nclassify = BOTH[@1]",
    ),
    "a function with no file": case(
        "from app.values import classify\n", values="classify = eval('lambda d: [((), @1, ())]')"
    ),
}

ENVIRONMENT = {
    "a variable read at import": (
        "LIMIT",
        "import os\nN = os.environ['LIMIT']\nrule = lambda d: N",
    ),
    "a variable read in a call": ("LIMIT", "import os\nrule = lambda d: os.environ.get('LIMIT')"),
    "a variable read by a helper": (
        "LIMIT",
        "from os import getenv\nenv = lambda name: getenv(name)\nrule = lambda d: env('LIMIT')",
    ),
    "the local time zone": ("TZ", "rule = lambda d: d['n'].astimezone().day"),
}


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    """Writes the files to a new place and imports them, as a new process would."""
    places = (tmp_path / str(number) for number in itertools.count())

    def forget():
        for name in [it for it in sys.modules if it.partition(".")[0] == "app"]:
            del sys.modules[name]

    def deploy(files, value="1"):
        package = next(places) / "app"
        package.mkdir(parents=True)
        for name, text in {"__init__": "", **files}.items():
            (package / f"{name}.py").write_text(text.replace("@1", value))
        forget()
        monkeypatch.syspath_prepend(package.parent)
        return importlib.import_module("app.main")

    yield deploy
    forget()
    monkeypatch.undo()
    time.tzset()


def definition(main):
    return main.CATALOGUE.definitions["f"]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_changes_the_definition_and_a_redeployment_does_not(deploy, edit):
    first, again, edited = (definition(deploy(EDITS[edit], value)) for value in "112")
    assert first == again != edited


@pytest.mark.parametrize("read", ENVIRONMENT)
def test_the_environment_counts_as_far_as_the_classifier_reads_it(deploy, monkeypatch, read):
    variable, rules = ENVIRONMENT[read]

    def definition_with(name, value):
        monkeypatch.setenv(name, value)
        time.tzset()
        return definition(deploy(case(rules=rules)))

    first = definition_with(variable, "AAA1")
    assert first == definition_with("UNRELATED", "1") != definition_with(variable, "AAA2")


def test_djangos_settings_and_time_zone_count():
    program = """
import sys
from django.conf import settings
from django.utils import timezone
settings.configure(TIME_ZONE=sys.argv[1], LIMIT=sys.argv[2], SECRET_KEY=sys.argv[3])
def classify(d): yield Count((timezone.make_aware(d['n']).day, settings.LIMIT))
"""
    program += CATALOGUE + "print(CATALOGUE.version)"
    first, other_secret, other_zone, other_limit = (
        subprocess.check_output([sys.executable, "-c", program, *settings.split()])
        for settings in ("UTC 1 a", "UTC 1 b", "Asia/Tokyo 1 a", "UTC 2 a")
    )
    assert first == other_secret
    assert len({first, other_zone, other_limit}) == 3


def test_comments_docstrings_and_layout_change_nothing(deploy):
    reworded = '''
    """The rules."""
    # A comment.

    def rule(
        d,
    ):
        """Large orders."""
        return (d["n"]) > 0x1  # more than one
    '''
    assert definition(deploy(case(rules=RULE))) == definition(deploy(case(rules=reworded)))


def test_what_the_classifier_does_not_reach_changes_nothing(deploy):
    files = case(
        """
        import logging, threading
        from app.values import CONFIG
        from app.views import view
        LOCK, log = threading.Lock(), logging.getLogger(__name__)
        def classify(d):
            with LOCK:
                log.debug('classifying')
            yield Count((CONFIG.limit,))
        """,
        values="import types\nCONFIG = types.SimpleNamespace(limit=5, host='web@1')",
        views="def view(context): return {'n': @1}",
    )
    assert definition(deploy(files, "1")) == definition(deploy(files, "2"))


def test_a_cache_that_is_already_filled_changes_nothing(deploy):
    files = case(
        rules="""
        from functools import cached_property
        class Limits:
            @cached_property
            def upper(self): return 5
        LIMITS, SEEN, TABLE = Limits(), {}, None
        def rule(d):
            global TABLE
            TABLE = TABLE or [LIMITS.upper]
            SEEN[d['n']] = d['n'] > TABLE[0]
            return SEEN[d['n']]
        """
    )
    cold = definition(deploy(files))
    warm = deploy(files)
    assert list(warm.classify({"n": 6})) == [warm.Count((True,))]
    assert definition(warm) == cold


def test_the_definition_is_that_of_the_running_code_though_its_file_was_replaced(deploy):
    expected = definition(deploy(case(rules=RULE)))
    running = deploy(case(rules=RULE))
    Path(running.__file__).with_name("rules.py").write_text(RULE.replace("@1", "22"))
    assert definition(running) == expected


def test_values_that_refer_to_each_other_are_described_once(deploy):
    rules = """
    NODES = [[] for _ in range(60)]
    for node in NODES: node += NODES
    def rule(d): return len(NODES) > @1
    """
    assert len({definition(deploy(case(rules=rules), value)) for value in "112"}) == 2


MANY_CONSTRUCTS = """
import dataclasses, enum, re, typing
class State(enum.StrEnum):
    PAID = 'paid'
    def label(self): return f'{self.value!r:>{WIDTH}} {"é"}' 'x'
class Pair(typing.NamedTuple):
    low: int = 1
@dataclasses.dataclass(frozen=True)
class Limits:
    pair: Pair = Pair()
WIDTH, KINDS, LIMITS, WORD = 8, {'a', 'b', State.PAID}, Limits(), re.compile('[a-z]+')
def rule(d, *, scale=1.5):
    match d:
        case {'n': int(n)} if (m := n * scale) > LIMITS.pair.low: return any(it for it in KINDS)
    return [State(it).label() for it in WORD.findall(d['n'])][0]
"""


def test_a_definition_is_the_same_under_every_python_version(deploy):
    """A change here rebuilds every user's statistics."""
    assert definition(deploy(case(rules=MANY_CONSTRUCTS))) == "c74340a5ea73ec35ad8e401b6b4191b8"


def test_an_edit_of_one_review_module_rebuilds_only_the_families_that_run_its_code(tmp_path):
    copy = tmp_path / "review"
    shutil.copytree(Path(truetally.review.__file__).parent, copy)
    program = f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location("truetally.review", {str(copy / "__init__.py")!r})
sys.modules[spec.name] = review = importlib.util.module_from_spec(spec)
spec.loader.exec_module(review)
for item in review.CATALOGUE.definitions.items(): print(*item)
"""
    for name in ("families/screening.py", "project.py", "permissions.py"):
        (copy / name).write_text((copy / name).read_text() + "\nADDED = 1\n")
    lines = subprocess.check_output(
        [sys.executable, "-c", program], text=True, env={**os.environ, "PYTHONHASHSEED": "7"}
    ).splitlines()
    edited, before = dict(map(str.split, lines)), truetally.review.CATALOGUE.definitions
    changed = {name for name in before if edited[name] != before[name]}
    assert changed == {"project-screening", "membership-screening"}
