"""A bundle's blocks as tables."""

from collections.abc import Iterator, Mapping
from typing import Any

from truetally.cli.output import print_table, say
from truetally.reader import Bundle


def print_bundle(bundle: Bundle) -> None:
    for block in bundle.blocks:
        leaves = list(_leaves(block.values))
        title = f"{block.metric}@{block.scope} ({block.lifecycle})"
        print_table(("field", "value"), [it for it in leaves if not _is_table(it[1])], title)
        for name, rows in leaves:
            if _is_table(rows):
                columns = list(dict.fromkeys(column for row in rows for column in row))
                print_table(columns, [[row.get(it) for it in columns] for row in rows], name)
        say()
    reason = f" ({bundle.fallback_reason})" if bundle.fallback_reason else ""
    say(f"{bundle.read_source}{reason}, as of {bundle.as_of}")


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        elif value != []:
            yield f"{prefix}{name}", value


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, Mapping) for row in value)
