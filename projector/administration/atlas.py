"""The roles as Atlas CLI commands. No Atlas tier lets a client create a role or a user."""

import re
import shlex
from collections.abc import Sequence

from truetally.core.errors import InvalidConfiguration
from truetally.mongo.queries import Document
from truetally.projector.administration.roles import ROLES, Resource, grants, role_name, roles_of
from truetally.store.store import DatabaseStore

_HEAD = """\
#!/bin/sh
# Creates Truetally's roles on Atlas. Run it after `atlas auth login`, as an owner of the project.
# Then run `truetally init` as a user with readWrite and dbAdmin on the database, and add users:
#   atlas dbusers create --username NAME --role ROLE@admin
set -e"""

# Atlas spells an action in capitals, with underscores between its words.
_IRREGULAR = {"inprog": "IN_PROG"}
# Atlas keeps these to itself. They only serve the oplog's headroom and a sharded cluster's id.
_RESERVED = ("local", "config")


def setup_plan(store: DatabaseStore) -> Document:
    names = {role: atlas_role_name(store, role) for role in roles_of(store)}
    commands = [
        ["atlas", "customDbRoles", "create", name, "--privilege", _privileges(store, role)]
        for role, name in names.items()
    ]
    return {"database": store.database.name, "roles": names, "commands": commands}


def as_script(plans: Sequence[Document]) -> str:
    """Several catalogues may share a role, and Atlas refuses to create one twice."""
    steps = {
        shlex.join(command): role
        for plan in plans
        for role, command in zip(plan["roles"], plan["commands"], strict=True)
    }
    return "\n\n".join(
        [_HEAD, *(f"# {role}: {ROLES[role]}\n{line}" for line, role in steps.items())]
    )


def atlas_role_name(store: DatabaseStore, role: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", role_name(store, role))


def _privileges(store: DatabaseStore, role: str) -> str:
    return ",".join(
        _action(action) + _place(resource)
        for resource, actions in grants(store, role).items()
        if not resource or resource[0] not in _RESERVED
        for action in sorted(actions)
    )


def _action(action: str) -> str:
    return _IRREGULAR.get(action) or re.sub(r"(?=[A-Z])", "_", action).upper()


def _place(resource: Resource) -> str:
    place = ".".join(filter(None, resource))
    if re.search(r'[,@"\r\n]', place):
        raise InvalidConfiguration(
            f"The Atlas CLI cannot name {place!r} in a privilege. Create the roles in Atlas's web "
            "page, with the privileges that `truetally init --print` lists."
        )
    return f"@{place}" if place else ""
