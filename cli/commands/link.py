import re
from datetime import UTC, datetime
from urllib.parse import urlsplit

import click

from truetally.cli.app import App, with_app
from truetally.cli.commands.serve import require_sidecar_extra
from truetally.cli.output import note, say
from truetally.core.access import Principal
from truetally.core.errors import NotInitialised, RollupNotFound, StatisticsUnavailable
from truetally.reader import Reader
from truetally.store.rollups.records import Rollup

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
@click.argument("name", metavar="ROLLUP_OR_PROJECT")
@click.option("--rollup/--project", "is_rollup", default=None, help="If both have the name.")
@click.option(
    "--claim", "claims", metavar="CLAIM=VALUE", multiple=True, help="One that the rollup binds."
)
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
def link(
    app: App,
    name: str,
    is_rollup: bool | None,
    claims: tuple[str, ...],
    subject: str | None,
    hours: float,
    address: str,
) -> None:
    """Print a dashboard address that signs its holder in to a rollup or a project.

    It is signed with TRUETALLY_JWT_SECRET, which must be that of `truetally serve`.
    """
    require_sidecar_extra()
    from truetally.reader.sidecar import SidecarSettings
    from truetally.reader.sidecar.links import Signer

    signer = Signer(SidecarSettings.from_environment(), address)
    with Reader(app.database, None, app.config) as reader:
        rollups = {} if is_rollup is False else {it.name: it for it in reader.rollups()}
    if name in rollups:
        page, viewer = {"rollup": name}, _rollup_viewer(app, rollups[name], claims, subject)
    elif is_rollup or claims or not app.catalogue_names:
        raise RollupNotFound(f"There is no rollup {name!r:.80}. See `truetally rollup list`.")
    else:
        page, viewer = {"project": name}, _project_viewer(app, name, subject)
    signed = signer.sign(page, viewer, hours * 3600)
    until = datetime.fromtimestamp(signed.expires_at, UTC)

    def for_people() -> None:
        say(signed.address)
        note(f"Whoever has this link can read {name} until {until:%Y-%m-%d %H:%M} UTC.")

    shown = {"dashboard": signed.address, "token": signed.token, "expires_at": until.isoformat()}
    app.report(shown, for_people)


def _rollup_viewer(
    app: App, rollup: Rollup, given: tuple[str, ...], subject: str | None
) -> Principal:
    from truetally.reader.sidecar.rollups.claims import ROLLUPS_CLAIM

    fields = {claim: field for field, claim in rollup.claims.items()}
    claims: dict[str, list[object]] = {}
    for claim, _, text in (it.partition("=") for it in given):
        if claim not in fields or not text:
            remedy = f"Give {' or '.join(fields)} as CLAIM=VALUE." if fields else "It binds none."
            raise click.UsageError(f"{claim!r:.80} is no claim of {rollup.name}. {remedy}")
        claims.setdefault(claim, []).append(_as_stored(app, rollup, fields[claim], text))
    if missing := [it for it in fields if it not in claims]:
        options = " ".join(f"--claim {it}=VALUE" for it in missing)
        raise click.UsageError(f"{rollup.name} shows each token only its own part. Add {options}.")
    values = {claim: it[0] if len(it) == 1 else it for claim, it in claims.items()}
    return Principal(subject or _NOBODY, {**values, ROLLUPS_CLAIM: [rollup.name]})


def _as_stored(app: App, rollup: Rollup, field: str, text: str) -> object:
    """A command line cannot tell 7 from "7", so the collection decides."""
    if not re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
        return text
    is_number = app.database[rollup.collection].find_one({field: int(text)}, {"_id": 1})
    return int(text) if is_number else text


def _project_viewer(app: App, project: str, subject: str | None) -> Principal:
    """Checked here, so that no link is printed that the sidecar would refuse."""
    from truetally.reader.sidecar.links import PROJECT_CLAIM, viewer_of

    if subject is None:
        principal = Principal(_NOBODY, {PROJECT_CLAIM: project})
        refusal = f"There is no project or rollup {project!r:.80}. Check the name, and --catalogue."
    else:
        principal = Principal(subject, {"tenant": project})
        refusal = (
            f"{subject!r:.80} may not read a project {project!r:.80}. Check both ids, or leave "
            "out --as for a link that reads all of the project."
        )
    try:
        with Reader(*app.parts) as reader:
            reader.describe(project, caller=viewer_of(principal, project))
    except StatisticsUnavailable, NotInitialised:
        raise StatisticsUnavailable(refusal) from None
    return principal
