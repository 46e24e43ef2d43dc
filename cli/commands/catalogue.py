import click

from truetally.cli.app import App, with_app
from truetally.cli.output import say
from truetally.core.tenant import NoTenant


@click.group()
def catalogue() -> None:
    """The catalogue in use."""


@catalogue.command()
@with_app
def show(app: App) -> None:
    """Each metric's meaning, scopes, source fields and permission."""
    declared = app.catalogue
    metrics = [
        {
            "metric": family.name,
            "scope": pattern,
            "meaning": view.meaning,
            "source_fields": sorted(
                {path for name in family.closure for path in declared.families[name].footprint}
            ),
            "permission": view.permission,
        }
        for family, pattern, view in declared.metrics.values()
    ]

    def for_people() -> None:
        is_whole = isinstance(declared.tenant, NoTenant)
        how = "as a whole" if is_whole else f"per {declared.tenant.path}"
        say(f"{declared.name}: {declared.collection}, counted {how}")
        for metric in metrics:
            say()
            say(f"{metric['metric']}@{metric['scope']}")
            fields = ", ".join(metric["source_fields"])
            for label, text in (
                ("", metric["meaning"]),
                ("Reads: ", fields),
                ("Who: ", metric["permission"]),
            ):
                if text:
                    say(f"  {label}{text}")

    app.report({"name": declared.name, "version": declared.version, "metrics": metrics}, for_people)
