"""Compares rollups with MongoDB's own answers for as long as it takes.

python -m tests.soak.rollups --answers 200000
"""

import sys
import time
from collections import Counter
from contextlib import ExitStack
from itertools import count

import click

from tests.support import servers
from tests.support.rollups.trial import WrongAnswer, run_round

DEPLOYMENTS = {
    "single": servers.single_member,
    "three": servers.three_members,
    "sharded": servers.sharded_cluster,
}
# Some sets of rollups are twenty times slower to ask than others, and must not take the whole run.
ROUND = {"rollups": 6, "askers": 4, "seconds": 20}
NOT_ANSWERS = (
    "writes",
    "transactions",
    "projector kills",
    "started over",
    "rejected by MongoDB",
    "wrong",
)


@click.command(help=__doc__)
@click.option("--answers", default=200_000, help="Stop when this many were compared.")
@click.option("--seed", default=1, help="The first round's seed. Each next round adds one.")
@click.option("--per-round", default=3_000, help="The most questions for each set of rollups.")
@click.option("--deployment", type=click.Choice(list(DEPLOYMENTS)), default="single")
@click.option("--uri", help="Use this server instead of starting one.")
def main(answers, seed, per_round, deployment, uri):
    totals, started = Counter(), time.monotonic()
    with ExitStack() as stack:
        uri = uri or stack.enter_context(DEPLOYMENTS[deployment]()).uri
        for number in count(seed):
            try:
                totals += run_round(uri, number, answers=per_round, **ROUND)
            except WrongAnswer as wrong:
                totals["wrong"] += 1
                click.echo(f"WRONG: {wrong}")
            compared = sum(n for name, n in totals.items() if name not in NOT_ANSWERS)
            seconds = time.monotonic() - started
            click.echo(f"seed {number}, {seconds:.0f} s, {compared:,} compared: {dict(totals)}")
            if compared >= answers or totals["wrong"] >= 10:
                break
    click.echo(f"{compared:,} answers compared, {totals['wrong']} wrong")
    sys.exit(1 if totals["wrong"] else 0)


if __name__ == "__main__":
    main()
