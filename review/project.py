"""A project's settings, and the screening rule that they set."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field, InstanceOf, StrictBool, StrictStr

from truetally.core import scope_of
from truetally.review.fields import Array, Entries, Fields, Ids, Integer, Positive, Whole

ROLES = ("reviewer", "admin", "owner")
SEARCH_STATES = ("visible", "importing", "deleted")
AUDIENCES = ("members", "admins")
DEFAULT_VISIBILITY = {
    "screening": "members",
    "annotation": "members",
    "screening_leaderboard": "admins",
    "annotation_leaderboard": "admins",
    "export": "admins",
}
# Every version of a question is a scope, so their number needs a bound.
MAX_QUESTION_VERSION = 10_000


def _check_fraction(parts: tuple[int, ...]) -> tuple[int, ...]:
    if len(parts) != 2 or not 0 <= parts[0] <= parts[1] or not parts[1]:
        raise ValueError("a fraction from 0 to 1, written like [1, 3]")
    return parts


class Thresholds(NamedTuple):
    min_votes: Positive = 2
    min_agreement: Annotated[Array[Integer], AfterValidator(_check_fraction)] = (1, 3)

    @classmethod
    def read(cls, fields: Fields) -> Thresholds:
        return fields.read(cls)

    def sufficient(self, includes: int, excludes: int) -> bool:
        votes, lead = includes + excludes, abs(includes - excludes)
        numerator, denominator = self.min_agreement
        return votes >= self.min_votes and lead > 0 and lead * denominator >= numerator * votes

    def overscreened(self, includes: int, excludes: int) -> bool:
        tie_breaker = self.min_votes % 2 == 0 and includes > 0 and excludes > 0
        return includes + excludes > self.min_votes + tie_breaker

    def outcome(self, includes: int, excludes: int) -> str:
        if not self.sufficient(includes, excludes):
            return "undecided"
        return "included" if includes > excludes else "excluded"


class Member(NamedTuple):
    id: str
    investigator_id: StrictStr | None = None
    is_admin: bool = False
    active: StrictBool = True

    @classmethod
    def read(cls, fields: Fields) -> Member:
        return fields.read(cls, is_admin=fields.get("role") in ("admin", "owner"))


class Standing(NamedTuple):
    member_ids: list[str]
    is_admin: bool


class Question(NamedTuple):
    id: str
    version: Annotated[Positive, Field(le=MAX_QUESTION_VERSION)] = 1
    # Set for the last step of its deletion, so that no command adds an answer.
    deleting: bool = False

    @classmethod
    def read(cls, fields: Fields) -> Question:
        return fields.read(cls, deleting=fields.get("deleting") is True)


class Stage(NamedTuple):
    id: str
    active: StrictBool = True
    mode: Literal["both", "screening", "annotation"] = "both"
    session_target: Positive | None = None
    max_in_progress: Whole | None = 100
    hide_excluded: StrictBool = False
    included_only: StrictBool = False
    excluded_grouping: Literal["with_unexcluded", "separate", "unavailable"] = "with_unexcluded"
    self_reconciliation: StrictBool = False
    questions: Ids = ()
    system_questions: Ids = ()
    visibility: InstanceOf[Fields] = Fields(None)

    @classmethod
    def read(cls, fields: Fields) -> Stage:
        # The one setting for which null (no limit) is not the default.
        limit = fields.source.get("max_in_progress", cls._field_defaults["max_in_progress"])
        return fields.read(cls, max_in_progress=limit, visibility=fields.inside("visibility"))

    def offers(self, study_class: str) -> bool:
        """Whether studies of a class can be available for annotation."""
        hidden = self.hide_excluded and study_class == "excluded"
        return self.active and self.mode != "screening" and not hidden


class Project:
    """Raises ValueError for what every read needs, and InvalidSettings later for the rest."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self._fields = fields = Fields(document)
        self.deleted = fields.get("deleted_at") is not None
        self.thresholds = Thresholds.read(fields.inside("screening"))
        self.visibility = fields.inside("visibility")
        self.members = Entries(fields, "members", Member.read)
        self.stages = Entries(fields, "stages", Stage.read)
        self.questions = Entries(fields, "questions", Question.read)
        self._standings: dict[str, Standing] = {}
        self._searches = fields.by_id("searches")
        self.hidden_searches = frozenset(
            key
            for key, search in self._searches.items()
            if search.get("state") not in ("visible", None)
            and Fields(search, f"searches[{key!r:.40}]").choice("state", SEARCH_STATES)
        )

    @cached_property
    def visible_searches(self) -> dict[str, Mapping[str, Any]]:
        return {key: it for key, it in self._searches.items() if key not in self.hidden_searches}

    def target(self, stage: Stage) -> int:
        return stage.session_target or self.thresholds.min_votes

    def class_of(self, includes: int, excludes: int) -> str:
        excluded = excludes > includes and self.thresholds.sufficient(includes, excludes)
        return "excluded" if excluded else "unexcluded"

    def standing(self, investigator_id: str) -> Standing | None:
        """None for someone who is not an active member."""
        if investigator_id not in self._standings and investigator_id in self._member_ids:
            members = map(self.members.get, self._member_ids[investigator_id])
            if active := [it for it in members if it and it.active]:
                is_admin = any(it.is_admin for it in active)
                self._standings[investigator_id] = Standing([it.id for it in active], is_admin)
        return self._standings.get(investigator_id)

    @cached_property
    def _member_ids(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for key, member in self.members.raw.items():
            if type(investigator := member.get("investigator_id")) is str and investigator:
                index.setdefault(investigator, []).append(key)
        return index

    def shows_members(self, setting: str, stage: Stage | None = None) -> bool:
        """Any value but "members", a misspelt one too, leaves it to the admins."""
        audience = self.visibility.get(setting, DEFAULT_VISIBILITY[setting])
        return bool((stage.visibility.get(setting, audience) if stage else audience) == "members")

    def labels(self) -> dict[str, str]:
        labels = {"": _label(self._fields.get("name"), self._fields.get("_id", ""))}
        for kind, entries, field in (
            ("stage", self.stages.raw, "name"),
            ("membership", self.members.raw, "name"),
            ("systematic-search", self.visible_searches, "name"),
            ("project-question", self.questions.raw, "text"),
        ):
            for key, entry in entries.items():
                labels[scope_of(kind, [key])] = _label(entry.get(field), key)
        return labels


def _label(name: object, key: object) -> str:
    return name if isinstance(name, str) and name else str(key)
