"""Results, timing, and the server and processes that the benchmarks run on."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pymongo.database import Database

from truetally.cli.local import install_mongodb
from truetally.cli.local.process import ServerProcess, free_port
from truetally.cli.local.replica_set import form_replica_set
from truetally.mongo.connection import connect

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Result:
    """A `gain` is how many times better we are, and a `cost` how many times worse."""

    work: str
    ours: float
    unit: str
    against: str = ""
    baseline: float | None = None
    kind: Literal["gain", "cost"] = "gain"
    target: float | None = None

    @property
    def ratio(self) -> float | None:
        if not self.baseline or not self.ours:
            return None
        more_is_better = self.unit.endswith("/s") or self.unit == "%"
        worse = self.baseline / self.ours if more_is_better else self.ours / self.baseline
        return worse if self.kind == "cost" else 1 / worse

    @property
    def is_met(self) -> bool | None:
        if self.target is None or self.ratio is None:
            return None
        return self.ratio <= self.target if self.kind == "cost" else self.ratio >= self.target


@dataclass(frozen=True)
class Bench:
    """`scale` shrinks every size, for a quick check that the benchmarks still run."""

    address: str
    scale: float
    replica_set: str = "bench"

    def size(self, full: int, least: int = 20) -> int:
        return min(full, max(least, int(full * self.scale)))

    def uri(self, name: str) -> str:
        return f"mongodb://{self.address}/{name}?replicaSet={self.replica_set}"

    @contextmanager
    def database(self, name: str) -> Iterator[Database[Any]]:
        database = connect(self.uri(name) + "&w=majority")
        with database.client as client:
            try:
                yield database
            finally:
                client.drop_database(name)

    @contextmanager
    def process(
        self,
        database: Database[Any],
        *arguments: object,
        env: Mapping[str, str] = {},
        **options: Any,
    ) -> Iterator[subprocess.Popen[bytes]]:
        """`python -m` with these arguments, on that database."""
        command = [sys.executable, "-m", *map(str, arguments)]
        environment = {**os.environ, "TRUETALLY_URI": self.uri(database.name), **env}
        options.setdefault("stderr", subprocess.DEVNULL)
        with subprocess.Popen(command, env=environment, cwd=ROOT, **options) as process:
            try:
                yield process
            finally:
                process.terminate()
                try:
                    process.wait(5)
                except subprocess.TimeoutExpired:
                    process.kill()

    def projector(self, database: Database[Any], *arguments: str) -> Any:
        return self.process(database, "truetally.cli", "run", *arguments)


@contextmanager
def server() -> Iterator[str]:
    """A one-member replica set with MongoDB's default settings."""
    with tempfile.TemporaryDirectory(prefix="truetally-bench-") as folder:
        program = install_mongodb() / "mongod"
        process = ServerProcess(Path(folder), free_port(), ["--replSet", "bench"], program=program)
        try:
            process.start()
            form_replica_set("bench", [process])
            yield process.address
        finally:
            process.kill()


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def alternate(
    actions: Mapping[str, Callable[[], object]],
    rounds: int,
    repeats: Mapping[str, int] = {},
    before: Callable[[], object] | None = None,
    is_warm: bool = False,
) -> dict[str, float]:
    """Median milliseconds. The actions take turns, after one untimed turn each unless warm."""
    samples: dict[str, list[float]] = {name: [] for name in actions}
    for action in () if is_warm else actions.values():
        action()
    for _ in range(rounds):
        for name, action in actions.items():
            for _ in range(repeats.get(name, 1)):
                if before:
                    before()
                samples[name].append(seconds(action))
    return {name: 1000 * statistics.median(times) for name, times in samples.items()}


def p95(samples: list[float]) -> float:
    return statistics.quantiles(samples, n=20)[-1]


def until(condition: Callable[[], Any], limit_seconds: float = 900, pause: float = 0.02) -> Any:
    deadline = time.monotonic() + limit_seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("a benchmark's condition never came true")
        time.sleep(pause)
    return value


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def require_equal(ours: object, theirs: object, what: str) -> None:
    if ours != theirs:
        raise AssertionError(f"{what}: {ours!r:.600} differs from {theirs!r:.600}")


def run_command(bench: Bench, database: Database[Any], *arguments: object) -> tuple[float, float]:
    """The seconds and peak megabytes of one `truetally` command, start-up included."""
    started, peak = time.perf_counter(), 0.0
    with bench.process(database, "truetally.cli", *arguments, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            # The entry disappears as the process ends.
            with suppress(IndexError, OSError):
                peak = peak_megabytes(process.pid)
            time.sleep(0.005)
    require_equal(process.returncode, 0, f"the exit status of {arguments[0]}")
    return time.perf_counter() - started, peak
