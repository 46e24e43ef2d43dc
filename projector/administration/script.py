"""What `init` does, and the roles, as commands that an administrator can review and run.

Nothing here asks the server, since whoever prints the script may have no access yet.
"""

import json
from collections.abc import Sequence

from truetally.mongo.failures import Code
from truetally.mongo.queries import Document
from truetally.projector.administration.roles import ROLES, privileges, role_name, roles_of
from truetally.store import schema
from truetally.store.rollups.records import ROLLUPS
from truetally.store.store import DatabaseStore, Store

_INDEX_EXISTS_UNDER_ANOTHER_NAME = 85
_ROLE_EXISTS = 51002

_HEAD = """\
// Sets up Truetally and its roles. Safe to repeat. Run it as an administrator:
//   mongosh URI --file THIS_FILE
// Then grant each user one of these roles, from the admin database.
{roles}

function run(database, command, harmlessCodes) {{
  try {{
    db.getSiblingDB(database).runCommand(command);
  }} catch (error) {{
    if (!harmlessCodes.includes(error.code)) throw error;
  }}
}}
"""


def setup_plan(store: DatabaseStore) -> Document:
    """A command has done its job too if it fails with one of its `harmless_codes`."""
    return {
        "database": store.database.name,
        "roles": {role: role_name(store, role) for role in roles_of(store)},
        "commands": [*_collection_steps(store), *_role_steps(store)],
    }


def as_script(plans: Sequence[Document]) -> str:
    names = {name: role for plan in plans for role, name in plan["roles"].items()}
    roles = (f"//   {_literal(name)}: {ROLES[role]}" for name, role in names.items())
    calls = dict.fromkeys(
        f"run({_literal(it['database'])}, {_laid_out(it['command'])}, {it['harmless_codes']});"
        for plan in plans
        for it in plan["commands"]
    )
    return "\n".join([_HEAD.format(roles="\n".join(roles)), *calls])


def mongosh_line(database: str, command: Document) -> str:
    return f"db.getSiblingDB({_literal(database)}).runCommand({_literal(command)})"


def _collection_steps(store: DatabaseStore) -> list[Document]:
    if not isinstance(store, Store):
        creations = ({"create": name} for name in (store.projector.name, ROLLUPS))
        return [_step(store.database.name, it, Code.NAMESPACE_EXISTS) for it in creations]
    database, wanted = store.database.name, schema.wanted_indexes(store)
    documents = [schema.installation(store), *schema.control_documents(store)]
    upserts = [
        {"q": {"_id": it["_id"]}, "u": {"$setOnInsert": it}, "upsert": True} for it in documents
    ]
    return [
        *(_step(database, {"create": name}, Code.NAMESPACE_EXISTS) for name in wanted),
        *(
            _step(
                database,
                {"createIndexes": name, "indexes": it, **schema.COMMIT_QUORUM},
                _INDEX_EXISTS_UNDER_ANOTHER_NAME,
            )
            for name, it in wanted.items()
            if it
        ),
        _step(database, {"update": store.control.name, "updates": upserts}),
    ]


def _role_steps(store: DatabaseStore) -> list[Document]:
    steps = []
    for role in roles_of(store):
        name = role_name(store, role)
        steps.append(
            _step("admin", {"createRole": name, "privileges": [], "roles": []}, _ROLE_EXISTS)
        )
        steps.append(_step("admin", {"updateRole": name, "privileges": privileges(store, role)}))
    return steps


def _step(database: str, command: Document, *harmless_codes: int) -> Document:
    return {"database": database, "command": command, "harmless_codes": [*map(int, harmless_codes)]}


def _laid_out(command: Document) -> str:
    """A closing list gets a line for each item."""
    *_, (last, items) = command.items()
    if not items or not isinstance(items, list):
        return _literal(command)
    lines = ",\n".join(f"  {_literal(item)}" for item in items)
    return f"{_literal({**command, last: []}).removesuffix(']}')}\n{lines}\n]}}"


def _literal(value: object) -> str:
    """ASCII JSON is JavaScript on one line, whatever a name holds."""
    return json.dumps(value)
