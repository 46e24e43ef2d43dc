"""Answers to each question. A question has one row, which holds all its stages and versions.

A question that the project does not list is a system question: the platform's own. It has a scope
as soon as a study answers it, or a stage names it in `system_questions`.
"""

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


def count_answers(study: Study) -> Iterator[Count]:
    """Buckets are (field, stage, version), and ("studies",) for the question as a whole.

    The row with no key has a bucket for each question, from which system questions are listed.
    """
    given = Counter(
        (
            identifier(answer.get("question_id"), "answers.question_id"),
            identifier(answer.get("stage_id"), "answers.stage_id"),
            _version(answer.get("version")),
            flag(answer.get("suppressed"), "answers.suppressed"),
        )
        for answer in entries(study, "answers")
    )
    for question in dict.fromkeys(key[0] for key in given):
        yield Count((question,))
    answered = set()
    for (question, stage, version, suppressed), amount in given.items():
        row = (question,)
        yield Count(("suppressed" if suppressed else "answers", stage, version), amount, row)
        if not suppressed:
            yield Count(("studies", stage, version), row=row)
            if question not in answered:
                answered.add(question)
                yield Count(("studies",), row=row)


def _require_question(context: ProjectContext, question_id: str) -> None:
    project = context.settings
    if not (
        project.questions.get(question_id)
        or context.row(question_id)
        or any(question_id in stage.system_questions for stage in project.stages.values())
    ):
        raise StatisticsUnavailable()


def _answered_versions(context: ProjectContext, stage_id: str, question_id: str) -> set[int]:
    return {bucket[2] for bucket in context.row(question_id) if bucket[1:2] == (stage_id,)}


def _version_answers(
    context: ProjectContext, stage_id: str, question_id: str, version: str
) -> dict[str, int]:
    existing(context.settings.stages.get(stage_id))
    _require_question(context, question_id)
    question = context.settings.questions.get(question_id)
    versions = (
        range(question.version, 0, -1)
        if question
        else {1, *_answered_versions(context, stage_id, question_id)}
    )
    if version not in map(str, versions):
        raise StatisticsUnavailable()
    row = context.row(question_id)
    return {field: row[field, stage_id, int(version)] for field in _FIELDS}


def _question_answers(context: ProjectContext, question_id: str) -> dict[str, int]:
    _require_question(context, question_id)
    values = dict.fromkeys(_FIELDS, 0)
    for (field, *place), amount in context.row(question_id).items():
        # A study with answers in two stages or versions is still one study.
        if field != "studies" or not place:
            values[field] += amount
    return values


def _system_questions(context: ProjectContext) -> list[str]:
    project = context.settings
    named = {it for stage in project.stages.values() for it in stage.system_questions}
    answered = {question_id for (question_id,) in context.row()}
    return sorted(it for it in named | answered if it not in project.questions)


def _each_question(context: ProjectContext) -> Scopes:
    return product([*context.settings.questions, *_system_questions(context)])


def _each_version(context: ProjectContext) -> Scopes:
    system_questions = _system_questions(context)
    for stage in context.settings.stages.values():
        asked = dict.fromkeys(stage.questions + stage.system_questions)
        for question in filter(None, map(context.settings.questions.get, asked)):
            yield from product([stage.id], [question.id], range(1, question.version + 1))
        for question_id in system_questions:
            versions = _answered_versions(context, stage.id, question_id)
            if question_id in asked:
                versions.add(1)
            yield from product([stage.id], [question_id], sorted(versions))


QUESTION_ANSWERS = Family(
    "question-answers",
    footprint=ANSWER_FIELDS,
    classify=count_answers,
    views={
        "stage-question-version:S:Q:V": View(
            _version_answers,
            scopes=_each_version,
            meaning="Answers to one version of a question in a stage",
            permission=MEMBERSHIP,
        ),
        "project-question:Q": View(
            _question_answers,
            scopes=_each_question,
            meaning="Answers to a question, over all stages and versions",
            permission=MEMBERSHIP,
        ),
    },
)
