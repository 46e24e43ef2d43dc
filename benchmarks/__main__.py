import os
import platform
from importlib import import_module
from pathlib import Path

import click
import pymongo

from benchmarks import report
from benchmarks.harness import Bench, server

# name: module:function
SUITES = {
    "rollups-small": "rollups:at_ten_thousand",
    "rollups": "rollups:at_a_million",
    "rollups-large": "rollups:at_ten_million",
    "rollups-backlog": "rollups:catching_up",
    "reads": "reads:against_facet",
    "varied": "varied:one_project",
    "scale": "reads:at_scale",
    "http": "sidecar:requests",
    "http-replicated": "replicated:sidecar",
    "routes": "sidecar:routes",
    "notifications": "sidecar:notifications",
    "cli": "command_line:start_up",
    "commands": "commands:at_two_sizes",
    "votes": "writes:votes",
    "writers": "writes:other_writers",
    "neighbour": "neighbours:large_documents",
    "saturated": "neighbours:saturated",
    "backlog": "backlog:one_project",
    "scattered": "backlog:scattered",
    "import": "imports:from_file",
    "import-memory": "imports:memory",
    "hiding": "imports:hiding",
    "families": "families:families_and_commands",
    "fleet": "fleet:enable_all",
    "orders": "untuned:orders",
    "heavy": "untuned:heavy_studies",
    "mapping": "mapping:rebuild",
    "sharded": "sharded:through_a_router",
    "replicated": "replicated:three_members",
}


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--scale", type=click.FloatRange(0, 1), default=1.0, help="Shrink every size.")
@click.option("--plot", type=click.Path(path_type=Path), help="Write a PNG of the main ratios.")
def main(suites: tuple[str, ...], scale: float, plot: Path | None) -> None:
    """Runs the named suites, or all, and prints Markdown tables."""
    results = []
    for name in suites or SUITES:
        module, _, function = SUITES[name].partition(":")
        # A server of its own keeps one suite's cache and oplog from weighing on the next.
        with server() as address:
            if not results:
                click.echo(_setting(address))
            click.echo(f"\n### {name}\n\n{report.HEADER}")
            for result in getattr(import_module(f"benchmarks.{module}"), function)(
                Bench(address, scale)
            ):
                click.echo(report.row(result))
                results.append(result)
    if plot:
        report.plot(results, plot)


def _setting(address: str) -> str:
    with pymongo.MongoClient(address) as client:
        version = client.server_info()["version"]
    return (
        f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, "
        f"PyMongo {pymongo.version}, MongoDB {version}"
    )


if __name__ == "__main__":
    main()
