"""A session's answers. Those of a reconciliation session carry `reconciliation: true`."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from truetally.core import Command, Decision
from truetally.core.command import Document
from truetally.core.errors import InvalidCommand
from truetally.core.footprint import plain_number
from truetally.review.commands.checks import check_choice, check_ids, listed, refuse_if_deleting
from truetally.review.commands.edits import Found, Match, Seat, only
from truetally.review.project import Project, Question
from truetally.review.study import entries


class Answer(NamedTuple):
    """With no `version`, it answers the question's current one."""

    question_id: str
    value: Any
    version: int | None = None
    suppressed: bool = False


Answers = Iterable[Answer | Mapping[str, Any]]


def checked_answers(answers: Answers) -> list[Answer]:
    try:
        given = [it if isinstance(it, Answer) else Answer(**it) for it in answers]
    except TypeError:
        raise InvalidCommand(
            "Give answers as a list, each with a question_id and a value, "
            "and at most a version and suppressed besides."
        ) from None
    for answer in given:
        check_ids(question_id=answer.question_id)
        check_choice("suppressed", answer.suppressed, (True, False))
    return given


def of_session(seat: Seat, reconciliation: bool) -> Match:
    """Matches a session's entry, and its answers."""
    check_choice("reconciliation", reconciliation, (True, False))
    return lambda it: seat.holds(it) and (it.get("reconciliation") is True) == reconciliation


def _question(project: Project, seat: Seat, question_id: str) -> Question | None:
    """A system question of the seat's stage has one version."""
    stage = project.stages.get(seat.stage_id)
    if question_id not in project.questions and stage and question_id in stage.system_questions:
        return Question(question_id)
    return project.questions.get(question_id)


def _version(project: Project, seat: Seat, question_id: str, version: int | None) -> int:
    question = listed(_question(project, seat, question_id), "question", question_id)
    refuse_if_deleting(question)
    current = question.version
    if version is not None and (type(version) is not int or not 1 <= version <= current):
        raise InvalidCommand(
            f"Question {question_id!r:.80} has no version {version!r:.20}. "
            f"Its current one is {current}."
        )
    return version or current


def _subject(answer: Document) -> tuple[str, str]:
    """The question and version, as text, because a stored value may be of any type."""
    version = answer.get("version")
    return str(answer.get("question_id")), str(1 if version is None else plain_number(version))


def with_answers(found: Found, seat: Seat, reconciliation: bool, given: list[Answer]) -> Document:
    """Replaces the session's answers to current versions, and to older ones that are given."""
    project, own = found.project, of_session(seat, reconciliation)
    marks = {**seat.fields(), **({"reconciliation": True} if reconciliation else {})}
    new = [
        {**marks, **it._asdict(), "version": _version(project, seat, it.question_id, it.version)}
        for it in given
    ]
    answered = set(map(_subject, new))

    def is_replaced(answer: Document) -> bool:
        question_id, version = subject = _subject(answer)
        question = _question(project, seat, question_id)
        return subject in answered or (question is not None and version == str(question.version))

    kept: list[Document] = []
    replaced: defaultdict[tuple[str, str], deque[Document]] = defaultdict(deque)
    for answer in entries(found.study, "answers"):
        (replaced[_subject(answer)] if own(answer) and is_replaced(answer) else kept).append(answer)
    for answer in new:
        earlier = replaced[_subject(answer)]
        kept.append({**earlier.popleft(), **answer} if earlier else answer)
    return {**found.study, "answers": kept}


def change_answer(
    project_id: str,
    study_id: Any,
    member_id: str,
    stage_id: str,
    question_id: str,
    value: Any,
    *,
    version: int | None = None,
    position: int | None = None,
    reconciliation: bool = False,
) -> Command:
    """`position`, from 0, chooses among the session's repeated answers to the question."""
    seat = Seat(project_id, study_id, member_id, stage_id)
    choice = _Choice(question_id, version, position, reconciliation)
    return _set_in_answer("change-answer", seat, choice, {"value": value})


def suppress_answer(
    project_id: str,
    study_id: Any,
    member_id: str,
    stage_id: str,
    question_id: str,
    suppressed: bool = True,
    *,
    version: int | None = None,
    position: int | None = None,
    reconciliation: bool = False,
) -> Command:
    """`suppressed=False` brings the answer back."""
    check_choice("suppressed", suppressed, (True, False))
    seat = Seat(project_id, study_id, member_id, stage_id)
    choice = _Choice(question_id, version, position, reconciliation)
    return _set_in_answer("suppress-answer", seat, choice, {"suppressed": suppressed})


class _Choice(NamedTuple):
    question_id: str
    version: int | None
    position: int | None
    reconciliation: bool


def _set_in_answer(kind: str, seat: Seat, choice: _Choice, fields: Document) -> Command:
    question_id, position = choice.question_id, choice.position
    check_ids(question_id=question_id)
    own = of_session(seat, choice.reconciliation)

    def edit(found: Found) -> Decision:
        version = str(_version(found.project, seat, question_id, choice.version))
        answers = entries(found.study, "answers")
        repeats = [it for it in answers if own(it) and _subject(it) == (question_id, version)]
        if not repeats:
            raise seat.lacks(f"answer to version {version} of question {question_id!r:.80}")
        if position is not None or len(repeats) > 1:
            check_choice("position", position, range(len(repeats)))
        chosen = repeats[position or 0]
        changed = [{**it, **fields} if it is chosen else it for it in answers]
        return Decision({**found.study, "answers": changed}, "annotation-content-changed")

    content = {**choice._asdict(), **fields}
    return seat.command(kind, content, edit, {"questions": only(question_id)})
