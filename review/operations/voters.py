"""Turns a file's votes into a project's: finds each screener's member, and the stage."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from truetally.core.errors import UnreadableFile
from truetally.mongo.queries import Document
from truetally.review.commands.checks import listed
from truetally.review.files import Choices, Vote
from truetally.review.files.faults import fault, quoted
from truetally.review.files.screeners import name_key
from truetally.review.operations.projects import entries_of

MAX_NEW_MEMBERS = 10_000
_MAX_NAME_LENGTH = 200


def opened[T](path: Path, records: Iterator[T]) -> tuple[Iterator[T], str]:
    """The records and the file's digest. A file of the wrong kind is refused here already."""
    first = next(records)
    with path.open("rb") as file:
        return chain([first], records), hashlib.file_digest(file, "sha256").hexdigest()


def with_members(choices: Choices | None, project: Document) -> Choices:
    """A column that is headed with any of a member's names holds their votes."""
    members = entries_of(project, "members").values()
    names = [it.get(field) for it in members for field in ("id", "investigator_id", "name")]
    choices = choices or Choices()
    return choices._replace(members=[*choices.members, *map(str, filter(None, names))])


def as_parameters(choices: Choices | None) -> Document:
    """So that an operation is not resumed with another reading of its file."""
    given = {name: it for name, it in (choices or Choices())._asdict().items() if it}
    return {name: it if isinstance(it, str) else sorted(it) for name, it in given.items()}


def fault_in(path: Path, line: int, problem: str, column: str | None = None) -> UnreadableFile:
    return UnreadableFile(f"{path}: {fault(line, problem, column)}")


class Voters:
    """With `create`, an unknown screener joins `new_members`."""

    def __init__(self, path: Path, project: Document, stage_id: str | None, create: bool) -> None:
        self._path = path
        self._create = create
        self._members = dict(entries_of(project, "members"))
        self._stage = _stage_field(project, stage_id)
        self._by_investigator: defaultdict[object, list[str]] = defaultdict(list)
        self._by_name: defaultdict[str, list[str]] = defaultdict(list)
        for key, member in self._members.items():
            self._by_investigator[str(member.get("investigator_id") or "")].append(key)
            self._by_name[name_key(str(member.get("name") or key))].append(key)
        self._known: dict[tuple[str | None, str], str] = {}
        self._ids_in_file: dict[str, str] = {}
        self.new_members: list[Document] = []

    def screenings(self, line: int, votes: Iterable[Vote]) -> list[Document]:
        found: dict[str, Document] = {}
        for vote in votes:
            screener = vote.screener_id, vote.screener_name
            if (member := self._known.get(screener)) is None:
                member = self._known[screener] = self._member(line, *screener)
            if member in found:
                problem = f"two votes belong to the member {quoted(member)}. Keep one."
                raise fault_in(self._path, line, problem)
            found[member] = {"member_id": member, **self._stage, "decision": vote.decision}
        return list(found.values())

    def note(self, line: int, member_id: str) -> None:
        """For a vote that names its member. It counts in totals even if there is none."""
        if self._create and member_id not in self._members:
            self._add(line, member_id, member_id, None)

    def _member(self, line: int, screener_id: str | None, name: str) -> str:
        key = screener_id or name
        matches = [key] if key in self._members else self._by_investigator.get(key)
        matches = matches or [
            it for it in self._by_name.get(name_key(name), ()) if self._may_be(it, screener_id)
        ]
        if len(matches) > 1:
            problem = f"{quoted(name)} fits the members {quoted(matches)}. Write the member's id."
            raise fault_in(self._path, line, problem)
        if not matches and not self._create:
            problem = (
                f"{quoted(name)} is not a member of the project. Correct the name or add the "
                "member; `import --create` adds them. For a column of other data, pass "
                "--not-screener."
            )
            raise fault_in(self._path, line, problem)
        member = matches[0] if matches else self._add(line, key, name, screener_id)
        if screener_id:
            self._ids_in_file[member] = screener_id
        return member

    def _may_be(self, member: str, screener_id: str | None) -> bool:
        """Namesakes whom the file tells apart by id are two people."""
        return screener_id is None or self._ids_in_file.get(member, screener_id) == screener_id

    def _add(self, line: int, key: str, name: str, investigator_id: str | None) -> str:
        if len(self.new_members) >= MAX_NEW_MEMBERS or len(key + name) > 2 * _MAX_NAME_LENGTH:
            problem = (
                f"{quoted(name)} is past the limit of {MAX_NEW_MEMBERS:,} new members with names "
                f"of {_MAX_NAME_LENGTH} characters. Check the screeners' column."
            )
            raise fault_in(self._path, line, problem)
        # A name alone proves no identity, so such a member gets no access.
        member = {"id": key, "investigator_id": investigator_id, "name": name, "role": "reviewer"}
        self._members[key] = member
        self._by_name[name_key(name)].append(key)
        self.new_members.append(member)
        return key


def _stage_field(project: Document, stage_id: str | None) -> dict[str, str]:
    """The given stage, or else the first that screens. A vote counts whatever its stage."""
    stages = entries_of(project, "stages")
    if stage_id is None:
        stage_id = next((it for it in stages if stages[it].get("mode") != "annotation"), None)
    else:
        listed(stages.get(stage_id), "stage", stage_id)
    return {} if stage_id is None else {"stage_id": stage_id}
