"""Creating and deleting one study, and voting on it."""

from collections.abc import Mapping
from typing import Any

from bson.errors import BSONError

from truetally.core import Command, Current, Decision
from truetally.core.classifier import Classifier, image_of
from truetally.core.command import Document
from truetally.core.errors import DocumentExists, InvalidCommand
from truetally.review.catalogue import CATALOGUE
from truetally.review.commands.checks import check_choice, check_ids, listed
from truetally.review.commands.edits import (
    Found,
    Match,
    Seat,
    check_visible,
    last,
    only,
    put,
    read_project,
    study_command,
    without,
)
from truetally.review.study import DECISIONS


def create_study(project_id: str, study: Mapping[str, Any]) -> Command:
    """`study` has an `_id`, so that a repeat names the same study, and a `search_id`."""
    if not isinstance(study, Mapping) or "_id" not in study:
        raise InvalidCommand("A new study needs an `_id`. Give it one, such as ObjectId().")
    document, search_id = {**study, "project_id": project_id}, study.get("search_id", "")
    check_ids(project_id=project_id, search_id=search_id)
    check_choice("The study's project_id", study.get("project_id", project_id), [project_id])
    _check_countable(document)

    def decide(current: Current) -> Decision:
        project = read_project(current, project_id)
        check_visible(project, search_id)
        listed(project.visible_searches.get(search_id), "search", search_id)
        if current.document is not None:
            raise DocumentExists(f"Study {document['_id']!r:.80} exists. Choose another id.")
        return Decision(document, "studies-imported")

    return Command(
        "create-study",
        document["_id"],
        document,
        decide,
        tenant=project_id,
        settings_fields={"deleted_at": 1, "searches": only(search_id)},
    )


def _check_countable(study: Document) -> None:
    try:
        image = image_of(CATALOGUE, study)
    except (BSONError, ValueError, OverflowError) as error:
        raise InvalidCommand(f"The study cannot be stored: {error!s:.200}. Correct it.") from None
    for outcome in Classifier(CATALOGUE).outcomes(image.footprint) if image else ():
        if outcome.fault:
            raise InvalidCommand(f"The study has a malformed `{outcome.fault}`. Correct it.")


def delete_study(project_id: str, study_id: Any) -> Command:
    return study_command(
        "delete-study", project_id, study_id, {}, lambda found: Decision(None, "study-deleted")
    )


def _by(member_id: str) -> Match:
    return lambda vote: vote.get("member_id") == member_id


def submit_vote(
    project_id: str, study_id: Any, member_id: str, stage_id: str, decision: str
) -> Command:
    """Corrects the member's vote if there is one, whatever stage it was cast in."""
    check_choice("decision", decision, DECISIONS)
    seat, own = Seat(project_id, study_id, member_id, stage_id), _by(member_id)

    def edit(found: Found) -> Decision:
        seat.stage(found.project)
        earlier = last(found.study, "screenings", own)
        study = put(found.study, "screenings", own, {**seat.fields(), "decision": decision})
        return Decision(study, "screening-corrected" if earlier else "screening-submitted")

    return seat.command("submit-vote", {"decision": decision}, edit)


def reset_vote(project_id: str, study_id: Any, member_id: str) -> Command:
    check_ids(member_id=member_id)

    def edit(found: Found) -> Decision:
        if not last(found.study, "screenings", _by(member_id)):
            raise InvalidCommand(
                f"Member {member_id!r:.80} has no vote on this study. Check the ids."
            )
        return Decision(without(found.study, "screenings", _by(member_id)), "screening-reset")

    content = {"member_id": member_id}
    return study_command("reset-vote", project_id, study_id, content, edit, actor=member_id)
