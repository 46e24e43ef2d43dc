"""What `init` does, as commands that an administrator can review and run."""

import json

from truetally.store.store import Document


def mongosh_line(database: str, command: Document) -> str:
    return f"db.getSiblingDB({_literal(database)}).runCommand({_literal(command)})"


def _literal(value: object, indent: int | None = None) -> str:
    """ASCII JSON is JavaScript, whatever a name holds."""
    return json.dumps(value, indent=indent)
