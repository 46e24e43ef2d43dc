"""Whole commands, start-up included, against a script that runs the live `$facet`."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks import data
from benchmarks.harness import ROOT, Bench, Result, alternate

_SCRIPT = """
import os, pymongo
from benchmarks.facet import live_figures
print(live_figures(pymongo.MongoClient(os.environ["TRUETALLY_URI"]).get_default_database(), "p"))
os._exit(0)  # as the command does, to skip PyMongo's wait at exit
"""


def start_up(bench: Bench) -> Iterator[Result]:
    environment = {**os.environ, "TRUETALLY_URI": bench.uri("cli")}

    def python(*arguments: str) -> partial[bytes]:
        return partial(
            subprocess.check_output, [sys.executable, *arguments], env=environment, cwd=ROOT
        )

    truetally = partial(python, "-m", "truetally.cli")
    times = alternate({"help": truetally("--help"), "driver": python("-c", "import pymongo")}, 10)
    yield Result(
        "`truetally --help`", times["help"], "ms", "importing PyMongo", times["driver"], "cost"
    )
    for size in (bench.size(1_000), bench.size(100_000)):
        with bench.database("cli") as database:
            data.load(database, [data.project("p")], size)
            times = alternate(
                {"ours": truetally("query", "p", "--json"), "script": python("-c", _SCRIPT)}, 7
            )
        work = f"`truetally query --json`, {size:,} studies"
        yield Result(work, times["ours"], "ms", "a script with the live $facet", times["script"])
