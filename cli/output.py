"""Output for people and for programs. Users' text is never markup or a terminal command."""

import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import click

from truetally.core.keys import to_json


def plain(value: object) -> str:
    text = "-" if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(
        ascii(it)[1:-1] if unicodedata.category(it) in ("Cc", "Cs") else it for it in text
    )


def say(text: str = "") -> None:
    click.echo(plain(text))


def note(text: str) -> None:
    """For stderr, which leaves stdout to the result."""
    click.echo(plain(text), err=True)


def note_problems(problems: Iterable[Mapping[str, object]]) -> None:
    for problem in problems:
        note(f"{problem['problem']} {problem['remedy']}")


def print_json(document: object) -> None:
    click.echo(document if isinstance(document, bytes) else to_json(document))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None
) -> None:
    # Imported here, since programs that ask for JSON should not wait for it.
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    listed = list(rows)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, column in enumerate(columns):
        cells = [row[index] for row in listed if row[index] is not None]
        is_numeric = bool(cells) and all(type(cell) in (int, float) for cell in cells)
        table.add_column(
            Text(plain(column)), justify="right" if is_numeric else "left", overflow="fold"
        )
    for row in listed:
        table.add_row(*(Text(plain(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 200)
    if title:
        console.print(Text(plain(title), style="bold"))
    console.print(table)


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """A bar on a terminal's stderr. Call the result with the amount done, and any new total."""
    if not sys.stderr.isatty():
        yield lambda done, total=None: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(escape(plain(description)), total=total)
        yield lambda done, total=None: bar.update(task, completed=done, total=total)
