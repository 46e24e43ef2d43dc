"""Reservations of a study's annotation slots. A time with no zone is UTC, as in PyMongo."""

from datetime import datetime
from typing import Any

from bson import DatetimeMS

from truetally.core import Command, Decision
from truetally.core.command import Document
from truetally.core.errors import InvalidCommand
from truetally.review.commands.edits import Found, Seat, last, put, study_command, without
from truetally.review.commands.slots import THRESHOLDS, require_in_stage, require_slot


def _check_time(name: str, value: object) -> None:
    if not isinstance(value, datetime):
        raise InvalidCommand(f"{name} must be a datetime, not {value!r:.80}.")


def allocate_reservation(
    project_id: str, study_id: Any, member_id: str, stage_id: str, expires_at: datetime
) -> Command:
    """Refuses a study whose slots others have taken. Renews a reservation that the member holds."""
    _check_time("expires_at", expires_at)
    seat = Seat(project_id, study_id, member_id, stage_id)
    reservation = {**seat.fields(), "expires_at": expires_at}

    def edit(found: Found) -> Decision:
        require_in_stage(found, seat)
        require_slot(found, seat)
        study = put(found.study, "reservations", seat.holds, reservation)
        return Decision(study, "annotation-reservation-allocated")

    return seat.command("allocate-reservation", reservation, edit, THRESHOLDS, reads_flags=True)


def release_reservation(project_id: str, study_id: Any, member_id: str, stage_id: str) -> Command:
    """The member gave the slot up."""
    seat = Seat(project_id, study_id, member_id, stage_id)
    return _remove("release-reservation", seat, "annotation-reservation-released")


def time_out_reservation(project_id: str, study_id: Any, member_id: str, stage_id: str) -> Command:
    """The application found the member idle or gone."""
    seat = Seat(project_id, study_id, member_id, stage_id)
    return _remove("time-out-reservation", seat, "annotation-reservation-timed-out")


def _remove(kind: str, seat: Seat, reason: str) -> Command:
    def edit(found: Found) -> Decision:
        if not last(found.study, "reservations", seat.holds):
            raise seat.lacks("reservation")
        return Decision(without(found.study, "reservations", seat.holds), reason)

    return seat.command(kind, {}, edit)


def expire_reservations(project_id: str, study_id: Any, now: datetime) -> Command:
    """Removes the study's reservations that expire by `now`, which may be none."""
    _check_time("now", now)
    deadline = int(DatetimeMS(now))

    def is_due(reservation: Document) -> bool:
        expiry = reservation.get("expires_at")
        if isinstance(expiry, datetime):
            expiry = DatetimeMS(expiry)
        return isinstance(expiry, DatetimeMS) and int(expiry) <= deadline

    def edit(found: Found) -> Decision:
        study = found.study
        if last(study, "reservations", is_due):
            study = without(study, "reservations", is_due)
        return Decision(study, "annotation-reservation-expired")

    return study_command("expire-reservations", project_id, study_id, {"now": now}, edit)
