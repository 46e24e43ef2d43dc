import click

from truetally.cli.output import plain
from truetally.core.errors import InvalidCommand


def confirm(question: str) -> None:
    """Asks on stderr. No answer, as in a script, is a refusal too."""
    try:
        is_wanted = click.confirm(plain(question), err=True)
    except click.Abort:
        is_wanted = False
    if not is_wanted:
        raise InvalidCommand("Nothing was changed. Answer y, or pass --yes.")
