"""Imports from a file, reads meanwhile, and hiding a search."""

import csv
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pymongo.database import Database

from benchmarks import data
from benchmarks.harness import Bench, Result, require_equal, run_command, seconds, until
from truetally.hook.operations import Operations
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE
from truetally.review.files import read_studies
from truetally.review.operations import delete_search, import_search, restore_search

_POPULATION = "search-population@project"


@contextmanager
def _upload(records: int) -> Iterator[Path]:
    """SyRF's upload CSV, with two columns of votes."""
    rng = random.Random(8)
    with TemporaryDirectory() as folder:
        path = Path(folder) / "upload.csv"
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["Title", "Authors", "Abstract", "Year", "Reviewer 1", "Reviewer 2"])
            for number in range(records):
                votes = rng.choices(["1", "0", ""], k=2)
                writer.writerow(
                    [f"Study {number}", "A. One;B. Two", rng.choice(data.ABSTRACTS), 2020, *votes]
                )
        yield path


def _parse_and_insert(database: Database[Any], path: Path) -> None:
    def documents() -> Iterator[dict[str, Any]]:
        for _, fields, votes in read_studies(path):
            screenings = [
                {"member_id": it.screener_name, "stage_id": "s0", "decision": it.decision}
                for it in votes
            ]
            yield {**fields, "project_id": "p", "search_id": "x", "screenings": screenings}

    data.insert(database, "bare", documents())


def from_file(bench: Bench) -> Iterator[Result]:
    size, ours, theirs = bench.size(100_000), [], []
    with (
        _upload(size) as path,
        bench.database("imports") as database,
        bench.database("bare") as bare,
    ):
        data.load(database, [data.project(name) for name in ("p0", "p1", "p2", "p3", "other")], 100)
        operations = Operations(database, CATALOGUE)

        def to_materialized(name: str) -> None:
            import_search(operations, name, path)
            with Reader(database, CATALOGUE) as reader:
                bundle = until(
                    lambda: (it := reader.query(name, caller=SYSTEM)).fallback_reason is None and it
                )
            require_equal(bundle[_POPULATION]["studies"], 100 + size, "studies after the import")

        with bench.projector(database), Reader(database, CATALOGUE) as reader:
            for name in ("p0", "p1", "p2"):
                ours.append(seconds(lambda name=name: to_materialized(name)))
                theirs.append(seconds(lambda: _parse_and_insert(bare, path)))
            work, baseline = (
                f"Import of {size:,} studies, file to Materialized",
                "parsing and insert_many",
            )
            yield Result(
                work, statistics.median(ours), "s", baseline, statistics.median(theirs), "cost", 2
            )
            reader.query("other", caller=SYSTEM)
            idle_until = time.monotonic() + 1
            idle = _read_while(reader, lambda: time.monotonic() < idle_until)
            arguments = "truetally.cli", "import", "p3", path
            with bench.process(database, *arguments, stdout=subprocess.DEVNULL) as importer:
                busy = _read_while(reader, lambda: importer.poll() is None)
            require_equal(importer.returncode, 0, "the import's exit status")
    work = "Reads of another project during that import"
    yield Result(f"{work}: Materialized", busy[0], "%", "when idle", idle[0], target=0.99)
    yield Result(f"{work}: median", busy[1], "ms", "when idle", idle[1], "cost")


def _read_while(reader: Reader, is_running: Callable[[], bool]) -> tuple[float, float]:
    """The percentage Materialized, and the median milliseconds."""
    reasons, times = [], []
    while is_running():
        times.append(
            seconds(lambda: reasons.append(reader.query("other", caller=SYSTEM).fallback_reason))
        )
        time.sleep(0.005)
    return 100 * reasons.count(None) / len(reasons), 1000 * statistics.median(times)


def memory(bench: Bench) -> Iterator[Result]:
    sizes, peaks = (bench.size(10_000), bench.size(1_000_000)), []
    for size in sizes:
        with _upload(size) as path, bench.database("memory") as database:
            data.load(database, [data.project("p")], 1)
            peaks.append(run_command(bench, database, "import", "p", path)[1])
            require_equal(database.studies.estimated_document_count(), size + 1, "studies imported")
    yield Result(
        f"Importer's peak memory, {sizes[1]:,} records",
        peaks[1],
        "MB",
        f"{sizes[0]:,} records",
        peaks[0],
        "cost",
        1.2,
    )


def hiding(bench: Bench) -> Iterator[Result]:
    """Hiding and revealing are one write each. Moving the studies is timed apart."""
    sizes, flips, moves = (bench.size(1_000), bench.size(100_000)), [], []
    for size in sizes:
        with bench.database("hiding") as database, Reader(database, CATALOGUE) as reader:
            data.load(database, [data.project("p", searches=1)], size)

            def flip(state: str, expected: int) -> None:
                database.projects.update_one({"_id": "p"}, {"$set": {"searches.0.state": state}})
                bundle = reader.query("p", caller=SYSTEM)
                require_equal(
                    (bundle.fallback_reason, bundle[_POPULATION]["studies"]),
                    (None, expected),
                    state,
                )

            with bench.projector(database):
                turns = [("deleted", 0), ("visible", size)] * 30
                flips.append(
                    1000 * statistics.median(seconds(lambda it=it: flip(*it)) for it in turns)
                )
                operations = Operations(database, CATALOGUE)
                moves.append(
                    [
                        seconds(partial(it, operations, "p", "x0"))
                        for it in (delete_search, restore_search)
                    ]
                )
    small = f"{sizes[0]:,} studies"
    yield Result(
        f"Hide or reveal a search of {sizes[1]:,} studies, and read",
        flips[1],
        "ms",
        small,
        flips[0],
        "cost",
        1.2,
    )
    for index, name in enumerate(("delete", "restore")):
        yield Result(
            f"`search {name}` to its end, {sizes[1]:,} studies",
            moves[1][index],
            "s",
            small,
            moves[0][index],
            "cost",
        )
