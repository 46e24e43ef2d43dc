"""SyRF's tables: the upload file, the three screening exports and the bulk update."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from truetally.review.files import headings
from truetally.review.files.added_columns import AddedColumn, added_columns
from truetally.review.files.faults import fault, quoted
from truetally.review.files.fields import LIST_FIELDS, set_list, settle_year
from truetally.review.files.records import BulkUpdate, StudyRecord, Vote
from truetally.review.files.scratch import Scratch
from truetally.review.files.table import Table
from truetally.review.files.votes import ExportedVotes, one_each

_UPDATABLE = ("pdf_relative_path", "custom_id")


def read_studies(table: Table) -> Iterator[StudyRecord]:
    id_column = table.find_only(headings.STUDY_ID)
    exported = _exported_votes(table, id_column)
    rows = _study_rows(table, exported)
    if id_column is None:
        yield from rows
        return
    heading = table.headings[id_column]
    with closing(Scratch()) as scratch:
        for row in rows:
            study_id = _study_id(row.fields.get("source_id", ""), row.line, heading)
            if exported and exported.row_per_vote:
                scratch.add_part(study_id.lower(), row)
            else:
                scratch.refuse_repeat(study_id.lower(), row.line, heading, study_id)
                yield row
        yield from map(_merge, scratch.parts_by_study())


def read_updates(table: Table) -> Iterator[BulkUpdate]:
    id_column = table.find_only(headings.STUDY_ID)
    if id_column is None:
        raise fault(table.header_line, "a bulk update needs a studyId column. Add one.")
    heading = table.headings[id_column]
    columns = {name: index for name, index in _field_columns(table).items() if name in _UPDATABLE}
    taken = {id_column, *columns.values(), None}
    _check_updatable(table, taken)
    added = added_columns(table, taken, votes_only=True)
    with closing(Scratch()) as scratch:
        for line, cells in table:
            study_id = _study_id(cells[id_column], line, heading)
            scratch.refuse_repeat(study_id, line, heading, study_id)
            yield BulkUpdate(
                line,
                study_id,
                set_fields={name: cells[index] for name, index in columns.items() if cells[index]},
                unset_fields=tuple(name for name, index in columns.items() if not cells[index]),
                votes=tuple(_read_added(added, line, cells, {})),
            )


def _check_updatable(table: Table, taken: set[int | None]) -> None:
    advice = "A bulk update holds studyId and any of pdfRelativePath, customId and vote columns."
    others = [index for index, heading in enumerate(table.headings) if heading]
    if len(others) == 1:
        raise fault(table.header_line, f"there is no column to update. {advice}")
    for index in others:
        name = table.plain_headings[index]
        if index not in taken and (name in headings.KNOWN or name in headings.BOOKKEEPING):
            problem = f"this cannot be updated, so remove the column. {advice}"
            raise fault(table.header_line, problem, table.headings[index])


def _exported_votes(table: Table, id_column: int | None) -> ExportedVotes | None:
    """None for an upload file."""
    decisions = table.find_only(headings.DECISIONS)
    if decisions is not None:
        exported = ExportedVotes(table, decisions)
        if exported.row_per_vote and id_column is None:
            problem = "a file with one row per vote needs its StudyId column. Export it again."
            raise fault(table.header_line, problem)
        return exported
    screeners = table.find(headings.SCREENER_IDS + headings.SCREENER_NAMES)
    if screeners is not None:
        problem = (
            "there are screeners but no ScreeningDecision or ScreeningDecisions column. "
            "Export the screening data again or, for one person's votes, use their name as heading."
        )
        raise fault(table.header_line, problem, table.headings[screeners])
    if table.find(headings.TITLE) is None:
        problem = (
            "there is neither a Title nor a ScreeningDecisions column, so these are not studies "
            "to import. Add one, or use the file as a bulk update."
        )
        raise fault(table.header_line, problem)
    return None


def _field_columns(table: Table) -> dict[str, int]:
    found = {name: table.find(names) for name, names in headings.FIELD_HEADINGS.items()}
    return {name: index for name, index in found.items() if index is not None}


def _study_rows(table: Table, exported: ExportedVotes | None) -> Iterator[StudyRecord]:
    columns = _field_columns(table)
    ignored = headings.BOOKKEEPING + (headings.VERDICTS if exported else ())
    taken = {*columns.values(), *(table.find([name]) for name in ignored)}
    added = added_columns(table, taken | (exported.columns if exported else set()))
    for line, cells in table:
        fields: dict[str, Any] = {name: cells[at] for name, at in columns.items() if cells[at]}
        if "title" not in fields and not exported and not fields.keys() & {"doi", "abstract"}:
            problem = "the study has no title, DOI or abstract. Give it one, or remove the row."
            raise fault(line, problem, table.headings[columns["title"]])
        for name in LIST_FIELDS:
            if name in fields:
                set_list(fields, name, fields[name].split(";"), line)
        settle_year(fields)
        votes = _read_added(added, line, cells, fields)
        if exported:
            votes = exported.read(line, cells) + votes
            yield StudyRecord(line, fields, one_each([(line, vote) for vote in votes]))
        else:
            yield StudyRecord(line, fields, tuple(votes))


def _read_added(
    columns: list[AddedColumn], line: int, cells: list[str], fields: dict[str, Any]
) -> list[Vote]:
    return [
        vote
        for column in columns
        if (cell := cells[column.position]) and (vote := column.read(line, cell, fields))
    ]


def _study_id(cell: str, line: int, heading: str) -> str:
    if not cell:
        raise fault(line, "the study id is blank. Fill it in, or remove the row.", heading)
    return cell


def _merge(parts: Iterator[StudyRecord]) -> StudyRecord:
    """One study from its rows in the long form."""
    first = next(parts)

    def votes() -> Iterator[tuple[int, Vote]]:
        yield from ((first.line, vote) for vote in first.votes)
        for part in parts:
            for name, value in part.fields.items():
                kept = first.fields.setdefault(name, value)
                if kept != value and name not in ("extra", "source_id"):
                    problem = (
                        f"{quoted(value)} contradicts {quoted(kept)} in the same study, "
                        f"which starts on line {first.line}. Make them agree, or correct the id."
                    )
                    raise fault(part.line, problem, name)
            yield from ((part.line, vote) for vote in part.votes)

    return first._replace(votes=one_each(votes()))
