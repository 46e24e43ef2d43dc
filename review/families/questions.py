"""Answers to each question. A question has one row, which holds all its stages and versions."""

from collections import Counter
from collections.abc import Iterator
from itertools import product

from truetally.core import Count, Family, Unclassified, View
from truetally.core.errors import StatisticsUnavailable
from truetally.review.families.scopes import ProjectContext, Scopes, existing
from truetally.review.permissions import MEMBERSHIP
from truetally.review.study import ANSWER_FIELDS, Study, entries, flag, identifier

_FIELDS = ("answers", "studies", "suppressed")


def _version(value: object) -> int:
    if value is None:
        return 1
    if type(value) is not int or not 1 <= value < 2**63:
        raise Unclassified("answers.version")
    return value


def _count_answers(study: Study) -> Iterator[Count]:
    """Buckets are (field, stage, version), and ("studies",) for the question as a whole."""
    given = Counter(
        (
            identifier(answer.get("question_id"), "answers.question_id"),
            identifier(answer.get("stage_id"), "answers.stage_id"),
            _version(answer.get("version")),
            flag(answer.get("suppressed"), "answers.suppressed"),
        )
        for answer in entries(study, "answers")
    )
    answered = set()
    for (question, stage, version, suppressed), amount in given.items():
        row = (question,)
        yield Count(("suppressed" if suppressed else "answers", stage, version), amount, row)
        if not suppressed:
            yield Count(("studies", stage, version), row=row)
            if question not in answered:
                answered.add(question)
                yield Count(("studies",), row=row)


def _version_answers(
    context: ProjectContext, stage_id: str, question_id: str, version: str
) -> dict[str, int]:
    existing(context.settings.stages.get(stage_id))
    question = existing(context.settings.questions.get(question_id))
    if version not in map(str, range(question.version, 0, -1)):
        raise StatisticsUnavailable()
    row = context.row(question_id)
    return {field: row[field, stage_id, int(version)] for field in _FIELDS}


def _question_answers(context: ProjectContext, question_id: str) -> dict[str, int]:
    existing(context.settings.questions.get(question_id))
    values = dict.fromkeys(_FIELDS, 0)
    for (field, *place), amount in context.row(question_id).items():
        # A study with answers in two stages or versions is still one study.
        if field != "studies" or not place:
            values[field] += amount
    return values


def _each_version(context: ProjectContext) -> Scopes:
    for stage in context.settings.stages.values():
        for question in filter(None, map(context.settings.questions.get, stage.questions)):
            yield from product([stage.id], [question.id], range(1, question.version + 1))


QUESTION_ANSWERS = Family(
    "question-answers",
    footprint=ANSWER_FIELDS,
    classify=_count_answers,
    views={
        "stage-question-version:S:Q:V": View(
            _version_answers,
            scopes=_each_version,
            meaning="Answers to one version of a question in a stage",
            permission=MEMBERSHIP,
        ),
        "project-question:Q": View(
            _question_answers,
            scopes=lambda context: product(context.settings.questions),
            meaning="Answers to a question, over all stages and versions",
            permission=MEMBERSHIP,
        ),
    },
)
