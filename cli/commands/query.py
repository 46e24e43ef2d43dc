import click

from truetally.cli.app import App, with_app
from truetally.cli.blocks import print_bundle
from truetally.reader import SYSTEM, Reader


@click.command()
@click.argument("tenant")
@click.argument("selections", nargs=-1, metavar="[METRIC@SCOPE]...")
@click.option("--live", is_flag=True, help="Calculate from the source, whatever is stored.")
@click.option("--as", "subject", metavar="SUBJECT", help="Apply this person's permissions.")
@click.option("--consumer", help="Obey this consumer's switch.")
@with_app
def query(
    app: App,
    tenant: str,
    selections: tuple[str, ...],
    live: bool,
    subject: str | None,
    consumer: str | None,
) -> None:
    """Read statistics of TENANT from one snapshot. With no selection, its overview."""
    caller = SYSTEM if subject is None else subject
    with Reader(*app.parts) as reader:
        bundle = reader.query(tenant, selections, caller=caller, consumer=consumer, live=live)
    app.report(bundle.to_json(), lambda: print_bundle(bundle))
