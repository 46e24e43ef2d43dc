import logging
import math
import secrets
import signal
import time
from pathlib import Path
from urllib.parse import urlencode

import click

from truetally.cli.app import DEFAULT_CATALOGUE, App, with_app
from truetally.cli.commands.serve import require_sidecar_extra
from truetally.cli.logs import log_to_stderr
from truetally.cli.output import note, progress, say
from truetally.core.errors import InvalidConfiguration

_TOKEN_SECONDS = 7 * 24 * 3600


@click.command()
@click.argument(
    "file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any free one.")
@click.option("--seconds", type=click.FloatRange(0), help="Stop after this long.")
@with_app
def demo(app: App, file: Path | None, port: int, seconds: float | None) -> None:
    """Show simulated reviewers at work, on a generated project or on a copy of an export.

    It runs the projector and the sidecar, and writes only to a project of its own.
    """
    require_sidecar_extra("local,sidecar")
    if app.catalogue_name != DEFAULT_CATALOGUE:
        raise InvalidConfiguration(
            "The demo shows the review catalogue. Leave out --catalogue and TRUETALLY_CATALOGUE, "
            "or see your own catalogue's dashboard with `truetally serve`."
        )
    log_to_stderr(logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(app, file, port, math.inf if seconds is None else seconds)
    except KeyboardInterrupt:
        note("Stopped.")


def _run(app: App, file: Path | None, port: int, seconds: float) -> None:
    import jwt
    from pydantic import SecretStr

    from truetally.cli.demo import DemoProject
    from truetally.hook import Hook
    from truetally.projector import Admin, Projector
    from truetally.reader.sidecar import Sidecar, SidecarSettings, server
    from truetally.review.sample import OWNER

    listener = app.exits.enter_context(server.listen("127.0.0.1", port))
    admin = Admin(*app.parts)
    with progress("Preparing the demo"):
        admin.init()
        project = DemoProject(Hook(*app.parts), file)
        project.prepare()
        app.exits.enter_context(Projector(*app.parts).running())
        admin.enable(project.id)

    secret = secrets.token_hex(32)
    # Built without the environment, whose keys and origins belong to a real sidecar.
    settings = SidecarSettings.model_construct(jwt_secret=SecretStr(secret))
    sidecar = Sidecar(app.uri, app.catalogue, app.config, settings)
    token = jwt.encode({"sub": OWNER, "exp": int(time.time()) + _TOKEN_SECONDS}, secret)
    address = server.address_of(listener)
    dashboard = f"{address}#{urlencode({'project': project.id, 'token': token})}"
    with server.running(sidecar, listener):
        shown = {"project": project.id, "dashboard": dashboard, "address": address, "token": token}
        app.report(shown, lambda: say(f"Dashboard: {dashboard}"))
        note(f"Simulated reviewers are at work on the project {project.id}. Ctrl-C stops the demo.")
        writes = project.simulate(seconds)
    note(
        f"Stopped after {writes} simulated writes. The project stays, and a local MongoDB runs on "
        "until `truetally local stop`."
    )
