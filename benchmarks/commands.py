"""Every command that reads or counts, start-up included, on some data and on ten times as much."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from bson import json_util

from benchmarks import data, rollups
from benchmarks.harness import Bench, Result, run_command


def _commands(pipeline: Path) -> list[tuple[object, ...]]:
    return [
        ("rollup", "create", "days", "orders", pipeline),
        ("aggregate", "orders", pipeline),
        ("explain", "orders", pipeline),
        ("rollup", "list"),
        ("rollup", "audit", "days"),
        ("query", "p"),
        ("query", "p", "--live"),
        *((name, "p") for name in ("ledger", "checkpoint", "history", "export")),
        *((name, "p") for name in ("audit", "rebuild")),
        ("status",),
        ("doctor",),
    ]


def _times(bench: Bench, size: int, pipeline: Path) -> list[float]:
    with bench.database("commands") as database:
        data.load(database, [data.project("p")], size)
        rollups.load(database, size)
        with bench.projector(database):
            return [run_command(bench, database, *it)[0] for it in _commands(pipeline)]


def at_two_sizes(bench: Bench) -> Iterator[Result]:
    size = bench.size(1_000_000, least=5_000)
    with TemporaryDirectory() as folder:
        pipeline = Path(folder) / "FILE"
        pipeline.write_text(json_util.dumps(rollups.by_day(rollups.START, 30)))
        small, large = (_times(bench, it, pipeline) for it in (size // 10, size))
    for command, tenth, whole in zip(_commands(Path("FILE")), small, large, strict=True):
        work = f"`{' '.join(map(str, command))}`, {size:,} documents"
        yield Result(work, whole, "s", "a tenth of the size", tenth, "cost", 10)
