"""A project in which hardly two studies are alike, so that grouping by footprint saves nothing."""

import random
from collections.abc import Iterator

from benchmarks import data
from benchmarks.backlog import Scenario
from benchmarks.harness import Bench, Result
from benchmarks.reads import check, one_shot, recounts
from truetally.reader import Reader
from truetally.review import CATALOGUE
from truetally.store.config import Config


def one_project(bench: Bench) -> Iterator[Result]:
    size, rng = bench.size(100_000), random.Random(8)
    project = data.project("p", members=40, questions=60)
    config = Config(max_selections=1_000)
    with bench.database("varied") as database, Reader(database, CATALOGUE, config) as reader:
        admin = data.fill(database, [project], 0)
        data.insert(database, "studies", (data.varied_study(rng, project, n) for n in range(size)))
        admin.enable("p")
        results = list(recounts(database, admin, reader, f"{size:,} varied studies", target=0.7))
        yield from results
        scenario = Scenario(bench, database, admin, [f"p-{number}" for number in range(size)])
        ours = scenario.ours(scenario.update)
        check(database, one_shot(database, "p"), "p")
        # Last, since it leaves the rows behind.
        theirs = scenario.theirs("tally")
    work = f"Backlog of {size:,} updates, one varied project"
    yield Result(work, ours.seconds, "s", "a loop that tallies votes", theirs.seconds, target=3)
    grouping = next(it for it in results if it.work.startswith("Floor")).ours / 1000
    yield Result("Floor: the recount's grouping alone", grouping, "s", "that loop", theirs.seconds)
