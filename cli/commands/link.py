from datetime import UTC, datetime
from urllib.parse import urlsplit

import click

from truetally.cli.app import App, with_app
from truetally.cli.commands.serve import require_sidecar_extra
from truetally.cli.output import note, say
from truetally.core.access import Principal
from truetally.core.errors import StatisticsUnavailable
from truetally.reader import Reader

_NOBODY = "truetally-link"
_MAX_HOURS = 24 * 366


def _checked_address(context: click.Context, option: click.Parameter, address: str) -> str:
    try:
        parts = urlsplit(address)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.netloc or parts.query or parts.fragment:
        raise click.BadParameter("Write it as https://HOST/, with a path if the proxy adds one.")
    return address


def _checked_hours(context: click.Context, option: click.Parameter, hours: float) -> float:
    if not 0 < hours <= _MAX_HOURS:
        raise click.BadParameter(f"Choose more than 0 and at most {_MAX_HOURS}.")
    return hours


@click.command()
@click.argument("name", metavar="PROJECT")
@click.option("--as", "subject", metavar="SUBJECT", help="Show only what this person may read.")
@click.option(
    "--hours",
    type=float,
    callback=_checked_hours,
    default=24,
    show_default=True,
    help="How long the link works.",
)
@click.option(
    "--address",
    envvar="TRUETALLY_SIDECAR_ADDRESS",
    default="http://127.0.0.1:8080/",
    show_default=True,
    callback=_checked_address,
    help="Where a browser reaches the sidecar.",
)
@with_app
def link(app: App, name: str, subject: str | None, hours: float, address: str) -> None:
    """Print a dashboard address that signs its holder in.

    It is signed with TRUETALLY_JWT_SECRET, which must be that of `truetally serve`.
    """
    require_sidecar_extra()
    from truetally.reader.sidecar import SidecarSettings
    from truetally.reader.sidecar.links import Signer

    signer = Signer(SidecarSettings.from_environment(), address)
    signed = signer.sign({"project": name}, _project_viewer(app, name, subject), hours * 3600)
    until = datetime.fromtimestamp(signed.expires_at, UTC)

    def for_people() -> None:
        say(signed.address)
        note(f"Whoever has this link can read {name} until {until:%Y-%m-%d %H:%M} UTC.")

    shown = {"dashboard": signed.address, "token": signed.token, "expires_at": until.isoformat()}
    app.report(shown, for_people)


def _project_viewer(app: App, project: str, subject: str | None) -> Principal:
    """Checked here, so that no link is printed that the sidecar would refuse."""
    from truetally.reader.sidecar.links import PROJECT_CLAIM, viewer_of

    if subject is None:
        principal = Principal(_NOBODY, {PROJECT_CLAIM: project})
        refusal = f"There is no project {project!r:.80}. Check the id, and --catalogue."
    else:
        principal = Principal(subject, {"tenant": project})
        refusal = (
            f"{subject!r:.80} may not read a project {project!r:.80}. Check both ids, or leave "
            "out --as for a link that reads all of the project."
        )
    try:
        with Reader(*app.parts) as reader:
            reader.describe(project, caller=viewer_of(principal, project))
    except StatisticsUnavailable:
        raise StatisticsUnavailable(refusal) from None
    return principal
