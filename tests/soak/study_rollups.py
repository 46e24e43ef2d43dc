"""Rollups of the soak's studies. They share the catalogues' projector, stream and reader."""

from tests.soak.plan import PROJECTS, PacedChecker, patiently
from tests.support.rollups import oracle
from truetally.core.times import parse_time

_OWNER = {"from": "projects", "localField": "project_id", "foreignField": "_id", "as": "project"}
_VOTES = {"$cond": [{"$isArray": "$screenings"}, {"$size": "$screenings"}, 0]}
ROLLUPS = {
    "decisions": [
        {"$unwind": "$screenings"},
        {"$group": {"_id": "$screenings.decision", "set": {"$addToSet": "$screenings.member_id"}}},
    ],
    "searches": [
        {"$group": {"_id": "$search_id", "n": {"$sum": _VOTES}, "most": {"$max": _VOTES}}}
    ],
    "thresholds": [
        {"$lookup": _OWNER},
        {"$group": {"_id": "$project.screening.min_votes", "n": {"$sum": 1}}},
    ],
}


def create_rollups(admin):
    for name, stages in ROLLUPS.items():
        admin.create_rollup(name, "studies", stages, ["project_id"], on_warning=len)


def unsound_rollups(admin):
    for name in ROLLUPS:
        if (found := admin.audit_rollup(name))["outcome"] == "Repaired":
            yield f"The rollup {name} ended with {found}."


class RollupChecker(PacedChecker):
    pause_seconds = 0.03

    def __init__(self, board, reader, witness):
        super().__init__(board, "rollups")
        self._reader, self._witness = reader, witness

    def check(self):
        chosen = {"project_id": {"$in": self.rng.sample(PROJECTS, self.rng.randint(1, 3))}}
        pipeline = [{"$match": chosen}, *self.rng.choice(list(ROLLUPS.values()))]
        acknowledged = self.board.acknowledged.value
        answer = self._reader.aggregate("studies", pipeline)
        expected = patiently(
            lambda: oracle.own_answer(self._witness, "studies", pipeline, answer.as_of)
        )
        if parse_time(answer.as_of) < acknowledged:
            self.fail(f"STALE answer as of {answer.as_of}")
        if not oracle.is_same(answer, expected, has_twins=True):
            self.fail(f"WRONG answer as of {answer.as_of} for {pipeline}: {answer}, not {expected}")
        self.counts["rollups", answer.fallback_reason or "Materialized"] += 1
