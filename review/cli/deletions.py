from typing import Any

import click

from truetally.cli.app import App, with_app
from truetally.cli.commands.operations import operation_id_option, purge, require_review, working
from truetally.cli.confirm import confirm
from truetally.cli.output import say
from truetally.hook import Hook
from truetally.hook.operations import Operations
from truetally.review import operations as review


@click.group()
def search() -> None:
    """Delete or restore a search."""


@search.command("delete")
@click.argument("project_id", metavar="PROJECT")
@click.argument("search_id", metavar="SEARCH")
@click.option(
    "--wait",
    "wait_seconds",
    type=click.IntRange(0),
    default=30,
    show_default=True,
    help="Seconds to wait for the project's other operations.",
)
@click.option("--cancel", is_flag=True, help="Abort the project's other operations first.")
@operation_id_option
@with_app
def delete_search(app: App, project_id: str, search_id: str, **options: Any) -> None:
    """Hide SEARCH and set its studies aside. Nothing is erased."""
    require_review(app, "search delete")
    with working(app, "Deleting") as operations:
        done = review.delete_search(operations, project_id, search_id, **options)
    message = (
        f"Cancelled the import of the search {search_id}."
        if done["state"] == "aborted"
        else f"Deleted the search {search_id} with {done['documents']:,} studies. "
        "`truetally search restore` undoes it."
    )
    app.report(done, lambda: say(message))


@search.command("restore")
@click.argument("project_id", metavar="PROJECT")
@click.argument("search_id", metavar="SEARCH")
@operation_id_option
@with_app
def restore_search(app: App, project_id: str, search_id: str, operation_id: str | None) -> None:
    """Bring SEARCH back, without its answers to questions deleted since."""
    require_review(app, "search restore")
    with working(app, "Restoring") as operations:
        done = review.restore_search(operations, project_id, search_id, operation_id=operation_id)
    message = f"Restored the search {search_id} with {done['documents']:,} studies."
    app.report(done, lambda: say(message))


@click.group()
def project() -> None:
    """Delete, restore or purge a project."""


@project.command("delete")
@click.argument("project_id", metavar="PROJECT")
@with_app
def delete_project(app: App, project_id: str) -> None:
    """Stop serving PROJECT. Nothing is erased."""
    require_review(app, "project delete")
    Hook(*app.parts).apply(review.delete_project(project_id))
    message = f"Deleted the project {project_id}. `truetally project restore` undoes it."
    app.report({"project": project_id, "deleted": True}, lambda: say(message))


@project.command("restore")
@click.argument("project_id", metavar="PROJECT")
@with_app
def restore_project(app: App, project_id: str) -> None:
    """Serve a deleted PROJECT again."""
    require_review(app, "project restore")
    Hook(*app.parts).apply(review.restore_project(project_id))
    message = f"Restored the project {project_id}."
    app.report({"project": project_id, "deleted": False}, lambda: say(message))


project.add_command(purge)


@click.group()
def question() -> None:
    """Delete a question and its answers."""


@question.command("delete")
@click.argument("project_id", metavar="PROJECT")
@click.argument("question_id", metavar="QUESTION")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@operation_id_option
@with_app
def delete_question(
    app: App, project_id: str, question_id: str, yes: bool, operation_id: str | None
) -> None:
    """Remove QUESTION and every answer to it. This cannot be undone."""
    require_review(app, "question delete")
    if not yes:
        answers, studies = review.count_answers(Operations(*app.parts), project_id, question_id)
        confirm(
            f"Erase the question {question_id} with its {answers:,} answers in {studies:,} "
            "studies, for good?"
        )
    with working(app, "Deleting") as operations:
        done = review.delete_question(
            operations, project_id, question_id, operation_id=operation_id
        )
    message = (
        f"Deleted the question {question_id} and its answers in {done['documents']:,} studies."
    )
    app.report(done, lambda: say(message))
