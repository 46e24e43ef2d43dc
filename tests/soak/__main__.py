import sys

import click

from tests.soak.plan import DEPLOYMENTS, Plan
from tests.soak.run import soak

COUNT = click.IntRange(1)


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=Plan.seed, help="Fixes the data and each worker's choices.")
@click.option("--reads", default=Plan.reads, type=COUNT, help="Checked reads to reach.")
@click.option("--writes", default=Plan.writes, type=COUNT, help="Acknowledged writes to reach.")
@click.option("--faults", default=Plan.faults, type=COUNT, help="Faults to inject.")
@click.option("--deployment", default=Plan.deployment, type=click.Choice(list(DEPLOYMENTS)))
@click.option("--minutes", default=Plan.minutes, help="Fail if the targets take longer.")
def main(**options):
    """Run the soak on servers of its own. Exits 1 on any finding."""
    report = soak(Plan(**options), lambda line: click.echo(line, err=True))
    click.echo(report)
    sys.exit(1 if report.failures else 0)


if __name__ == "__main__":
    main()
