import logging
import math
import secrets
import signal
from pathlib import Path

import click

from truetally.cli.app import DEFAULT_CATALOGUE, App, with_app
from truetally.cli.commands.serve import require_sidecar_extra
from truetally.cli.logs import log_to_stderr
from truetally.cli.output import note, print_table, progress, say
from truetally.core.access import Principal
from truetally.core.errors import InvalidConfiguration
from truetally.mongo.queries import Document

_ORDERS = 100_000
_TOKEN_SECONDS = 7 * 24 * 3600


@click.command()
@click.argument(
    "file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "--orders",
    type=click.IntRange(0, 10_000_000),
    help=f"About how many the shop has in a year. Default: {_ORDERS:,}, or none with FILE.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any free one.")
@click.option("--seconds", type=click.FloatRange(0), help="Stop after this long.")
@with_app
def demo(app: App, file: Path | None, orders: int | None, port: int, seconds: float | None) -> None:
    """Show a busy shop's rollups and a review at work, or a review made from an export.

    It runs the projector and the sidecar, and writes only to a collection and a project of its own.
    """
    require_sidecar_extra("local,sidecar")
    if app.catalogue_name != DEFAULT_CATALOGUE:
        raise InvalidConfiguration(
            "The demo shows the review catalogue. Leave out --catalogue and TRUETALLY_CATALOGUE, "
            "or see your own catalogue's dashboard with `truetally serve`."
        )
    log_to_stderr(logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if orders is None:
        orders = 0 if file else _ORDERS
    try:
        _run(app, file, orders, port, math.inf if seconds is None else seconds)
    except KeyboardInterrupt:
        note("Stopped.")


def _run(app: App, file: Path | None, orders: int, port: int, seconds: float) -> None:
    from pydantic import SecretStr

    from truetally.cli.demo import DemoProject
    from truetally.cli.demo_shop import DemoShop
    from truetally.hook import Hook
    from truetally.projector import Admin, Projector
    from truetally.reader.sidecar import Sidecar, SidecarSettings, server
    from truetally.reader.sidecar.links import Signer
    from truetally.reader.sidecar.rollups.claims import ROLLUPS_CLAIM
    from truetally.review.sample import OWNER

    listener = app.exits.enter_context(server.listen("127.0.0.1", port))
    admin = Admin(*app.parts)
    shop = DemoShop(app.database, orders) if orders else None
    with progress("Preparing the demo") as advance:
        admin.init()
        project = DemoProject(Hook(*app.parts), file)
        project.prepare()
        app.exits.enter_context(Projector(*app.parts).running())
        admin.enable(project.id)
        timings = shop.prepare(admin, advance) if shop else []

    # Built without the environment, whose keys and origins belong to a real sidecar.
    secret = SecretStr(secrets.token_hex(32))
    settings = SidecarSettings.model_construct(jwt_secret=secret, compare_live=True)
    sidecar = Sidecar(app.uri, app.catalogue, app.config, settings)
    address, rollups = server.address_of(listener), [it.rollup for it in timings]
    signer, visitor = Signer(settings, address), Principal(OWNER, {ROLLUPS_CLAIM: rollups})
    review = signer.sign({"project": project.id}, visitor, _TOKEN_SECONDS)
    first = {"rollup": rollups[0], "project": project.id} if rollups else None
    shown = {
        "shop": first and signer.sign(first, visitor, _TOKEN_SECONDS).address,
        "rollups": [it._asdict() for it in timings],
        "project": project.id,
        "dashboard": review.address,
        "address": address,
        "token": review.token,
    }
    with server.running(sidecar, listener):
        app.report(shown, lambda: _print_addresses(shown))
        people = "customers and reviewers" if shop else "reviewers"
        note(f"Simulated {people} are at work. Ctrl-C stops the demo.")
        writes = project.simulate(seconds, shop.trade if shop else None)
    note(
        f"Stopped after {writes} simulated writes. The data stays, and a local MongoDB runs on "
        "until `truetally local stop`."
    )


def _print_addresses(shown: Document) -> None:
    def milliseconds(seconds: float | None) -> float | None:
        return seconds and round(1000 * seconds, 1)

    if not shown["shop"]:
        say(f"Dashboard: {shown['dashboard']}")
        return
    rows = [
        (it["rollup"], milliseconds(it["live_seconds"]), milliseconds(it["stored_seconds"]))
        for it in shown["rollups"]
    ]
    print_table(("rollup", "live pipeline (ms)", "from the rollup (ms)"), rows)
    say()
    say(f"Shop:   {shown['shop']}")
    say(f"Review: {shown['dashboard']}")
