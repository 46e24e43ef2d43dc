"""Who may take up a study in a stage, by reserving it or by starting a session."""

from truetally.core.errors import InvalidCommand
from truetally.review.commands.edits import Found, Seat
from truetally.review.study import reservations, sessions, tally, votes

# The settings that the checks read.
THRESHOLDS = {"screening": 1}


def require_in_stage(found: Found, seat: Seat) -> None:
    if seat.stage(found.project).included_only:
        outcome = found.project.thresholds.outcome(*tally(votes(found.study)))
        if outcome != "included":
            raise InvalidCommand(
                f"Stage {seat.stage_id!r:.80} takes only included studies, and this one is "
                f"{outcome}. Choose another study."
            )


def require_slot(found: Found, seat: Seat) -> None:
    """Refuses a full study, unless the member has one of its slots."""
    target = found.project.target(seat.stage(found.project))
    candidates, _ = sessions(found.study)
    taken = set(candidates.get(seat.stage_id, ()))
    if "tracking" in found.flags:
        taken.update(reservations(found.study).get(seat.stage_id, ()))
    if seat.member_id not in taken and len(taken) >= target:
        raise InvalidCommand(
            f"The study is full in stage {seat.stage_id!r:.80}: {len(taken)} of {target} slots "
            "are taken. Choose another study."
        )
