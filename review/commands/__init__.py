"""Each function returns a command for `hook.apply`, which runs it as one operation."""

from truetally.review.commands.answers import Answer, change_answer, suppress_answer
from truetally.review.commands.reservations import (
    allocate_reservation,
    expire_reservations,
    release_reservation,
    time_out_reservation,
)
from truetally.review.commands.sessions import (
    complete_session,
    delete_session,
    save_session,
    start_session,
)
from truetally.review.commands.settings import (
    add_member,
    add_question,
    add_search,
    add_stage,
    change_member,
    change_question,
    change_stage,
    create_project,
    remove_member,
    remove_stage,
    set_thresholds,
    set_visibility,
)
from truetally.review.commands.studies import create_study, delete_study, reset_vote, submit_vote

__all__ = [
    "Answer",
    "add_member",
    "add_question",
    "add_search",
    "add_stage",
    "allocate_reservation",
    "change_answer",
    "change_member",
    "change_question",
    "change_stage",
    "complete_session",
    "create_project",
    "create_study",
    "delete_session",
    "delete_study",
    "expire_reservations",
    "release_reservation",
    "remove_member",
    "remove_stage",
    "reset_vote",
    "save_session",
    "set_thresholds",
    "set_visibility",
    "start_session",
    "submit_vote",
    "suppress_answer",
    "time_out_reservation",
]
