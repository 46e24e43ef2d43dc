import click

from truetally.cli.app import App, with_app
from truetally.cli.commands.operations import require_review
from truetally.cli.output import print_table, say
from truetally.core import Command
from truetally.core.errors import InvalidCommand
from truetally.hook import Hook
from truetally.mongo.queries import Document
from truetally.review import commands
from truetally.review.commands.checks import live_project
from truetally.review.operations.projects import entries_of, find_project
from truetally.review.project import ROLES

_project_argument = click.argument("project_id", metavar="PROJECT")
_member_argument = click.argument("member_id", metavar="MEMBER")
_name_option = click.option("--name", help="The name to show.")
_investigator_option = click.option(
    "--investigator",
    "investigator_id",
    metavar="ID",
    help="The subject of the member's tokens. A member without one reads nothing.",
)


@click.group()
def member() -> None:
    """List, add, change or deactivate a project's members."""


@member.command("list")
@_project_argument
@with_app
def list_members(app: App, project_id: str) -> None:
    """Show the members of PROJECT."""
    require_review(app, "member list")
    members = list(_members(app, project_id).values())
    rows = [
        (it["id"], it["name"], it["investigator_id"], it["role"], "yes" if it["active"] else "no")
        for it in members
    ]
    columns = ("id", "name", "investigator", "role", "active")
    app.report(
        {"members": members}, lambda: print_table(columns, rows) if rows else say("No members.")
    )


@member.command()
@_project_argument
@_member_argument
@_investigator_option
@_name_option
@click.option("--role", type=click.Choice(ROLES), default="reviewer", show_default=True)
@with_app
def add(
    app: App,
    project_id: str,
    member_id: str,
    investigator_id: str | None,
    name: str | None,
    role: str,
) -> None:
    """Add MEMBER, the id that votes and sessions carry, to PROJECT."""
    command = commands.add_member(project_id, member_id, investigator_id, name=name, role=role)
    _apply(app, command, project_id, member_id, "Added")


@member.command()
@_project_argument
@_member_argument
@_investigator_option
@_name_option
@click.option("--role", type=click.Choice(ROLES))
@with_app
def change(app: App, project_id: str, member_id: str, **options: str | None) -> None:
    """Change MEMBER, such as to give access to a screener whom an import created."""
    fields = {name: value for name, value in options.items() if value is not None}
    if not fields:
        raise InvalidCommand("There is nothing to change. Give --investigator, --name or --role.")
    command = commands.change_member(project_id, member_id, **fields)
    _apply(app, command, project_id, member_id, "Changed")


@member.command()
@_project_argument
@_member_argument
@with_app
def deactivate(app: App, project_id: str, member_id: str) -> None:
    """Stop MEMBER from reading and from adding work. Past work still counts."""
    command = commands.change_member(project_id, member_id, active=False)
    _apply(app, command, project_id, member_id, "Deactivated")


@member.command()
@_project_argument
@_member_argument
@with_app
def activate(app: App, project_id: str, member_id: str) -> None:
    """Undo a deactivation."""
    command = commands.change_member(project_id, member_id, active=True)
    _apply(app, command, project_id, member_id, "Activated")


def _apply(app: App, command: Command, project_id: str, member_id: str, done: str) -> None:
    require_review(app, "member")
    Hook(*app.parts).apply(command)
    changed = _members(app, project_id)[member_id]

    def for_people() -> None:
        say(f"{done} the member {member_id} of {project_id}.")
        if not changed["investigator_id"]:
            say("The member reads nothing until `truetally member change` gives an --investigator.")

    app.report({"project": project_id, **changed}, for_people)


def _members(app: App, project_id: str) -> dict[str, Document]:
    project = live_project(find_project(app.store, project_id), project_id)
    return {
        key: {
            "id": key,
            "name": entry.get("name"),
            "investigator_id": entry.get("investigator_id"),
            "role": entry.get("role") or "reviewer",
            "active": entry.get("active") in (None, True),
        }
        for key, entry in entries_of(project, "members").items()
    }
