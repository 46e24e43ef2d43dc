"""Studies from a table: a list of references, SyRF's screening exports, and its bulk update."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from truetally.review.files import headings
from truetally.review.files.faults import fault, quoted
from truetally.review.files.fields import LIST_FIELDS, parse_year, set_list
from truetally.review.files.records import BulkUpdate, StudyRecord
from truetally.review.files.scratch import by_study
from truetally.review.files.screeners import OtherColumns
from truetally.review.files.table import Table
from truetally.review.files.votes import ExportedVotes, one_each

_UPDATABLE = ("pdf_relative_path", "custom_id")


def read_studies(table: Table) -> Iterator[StudyRecord]:
    _refuse_other_exports(table)
    id_column = table.find_only(table.field_headings.get("source_id", ()))
    exported = _exported_votes(table, id_column)
    rows = _study_rows(table, exported)
    if id_column is None:
        yield from rows
        return
    heading = table.headings[id_column]
    keyed = ((_study_id(it.fields.get("source_id"), it.line, heading).lower(), it) for it in rows)
    for parts in by_study(keyed):
        study = next(parts)
        if exported and exported.row_per_vote:
            study = _merge(study, parts)
        elif repeat := next(parts, None):
            problem = f"the study {quoted(study.fields['source_id'])} is also on line {study.line}."
            raise fault(repeat.line, f"{problem} Keep one of the two.", heading)
        yield study


def read_updates(table: Table) -> Iterator[BulkUpdate]:
    id_column = table.find_only(headings.STUDY_ID)
    if id_column is None:
        raise fault(table.header_line, "a bulk update needs a studyId column. Add one.")
    advice = "A bulk update holds studyId and any of pdfRelativePath, customId and vote columns."
    if sum(map(bool, table.headings)) == 1:
        raise fault(table.header_line, f"there is no column to update. {advice}")
    columns = _field_columns(table)
    columns.pop("source_id", None)
    for name, index in columns.items():
        if name not in _UPDATABLE:
            problem = f"this cannot be updated, so remove the column. {advice}"
            raise fault(table.header_line, problem, table.headings[index])
    others = OtherColumns(table, {id_column, *columns.values()}, screeners="all")
    for line, cells in table:
        yield BulkUpdate(
            line,
            _study_id(cells[id_column], line, table.headings[id_column]),
            set_fields={name: cells[index] for name, index in columns.items() if cells[index]},
            unset_fields=tuple(name for name, index in columns.items() if not cells[index]),
            votes=tuple(others.read(line, cells, {})),
        )


def _refuse_other_exports(table: Table) -> None:
    """These hold work that would be lost if their rows were read as plain studies."""
    if {"questionid", "answer"}.issubset(table.plain_headings):
        problem = "this is SyRF's annotation export, which holds answers and cannot be imported."
        raise fault(table.header_line, f"{problem} Export the screening data instead.")
    names = {heading.split(".")[0] for heading in table.headings}
    if "screenings" in names or ("_id" in names and names & {"sessions", "answers"}):
        problem = "this is mongoexport's CSV, which turns votes and answers into text."
        raise fault(table.header_line, f"{problem} Export JSON Lines: leave out --type=csv.")


def _exported_votes(table: Table, id_column: int | None) -> ExportedVotes | None:
    """None for an upload file."""
    decisions = table.find_only(headings.DECISIONS)
    if decisions is not None:
        exported = ExportedVotes(table, decisions)
        if exported.row_per_vote and id_column is None:
            problem = "a file with one row per vote needs its StudyId column. Export it again."
            raise fault(table.header_line, problem)
        table.report.form = f"SyRF screening export, {'long' if exported.row_per_vote else 'wide'}"
        return exported
    screeners = table.find(headings.SCREENER_IDS + headings.SCREENER_NAMES)
    if screeners is not None:
        problem = (
            "there are screeners but no ScreeningDecision column, as in SyRF's annotation export. "
            "Export the screening data or, for one person's votes, head them 'Screener: NAME'."
        )
        raise fault(table.header_line, problem, table.headings[screeners])
    if table.find(table.field_headings["title"]) is None:
        problem = (
            "there is neither a Title nor a ScreeningDecisions column, so these are not studies "
            "to import. Add one, or use the file as a bulk update."
        )
        raise fault(table.header_line, problem)
    return None


def _field_columns(table: Table) -> dict[str, int]:
    found = {name: table.find(names) for name, names in table.field_headings.items()}
    columns = {name: index for name, index in found.items() if index is not None}
    table.report.columns.update({table.headings[index]: name for name, index in columns.items()})
    return columns


def _study_rows(table: Table, exported: ExportedVotes | None) -> Iterator[StudyRecord]:
    columns = _field_columns(table)
    taken = {*columns.values(), *(exported.columns if exported else ())}
    for index, name in enumerate(table.plain_headings):
        if name in headings.BOOKKEEPING or (exported and name in headings.VERDICTS):
            table.report.leave_out(f"column {table.headings[index]}")
            taken.add(index)
    others = OtherColumns(table, taken, screeners="none" if exported else "some")
    for line, cells in table:
        fields: dict[str, Any] = {name: cells[at] for name, at in columns.items() if cells[at]}
        if "title" not in fields and not exported and not fields.keys() & {"doi", "abstract"}:
            problem = "the study has no title, DOI or abstract. Give it one, or remove the row."
            raise fault(line, problem, table.headings[columns["title"]])
        for name in LIST_FIELDS:
            if name in fields:
                set_list(fields, name, fields[name].replace("\n", ";").split(";"), line)
        parse_year(fields)
        votes = tuple(others.read(line, cells, fields))
        if exported:
            votes = one_each((line, vote) for vote in exported.read(line, cells))
        yield StudyRecord(line, fields, votes)
    others.refuse_doubtful()


def _study_id(cell: str | None, line: int, heading: str) -> str:
    if not cell:
        raise fault(line, "the study id is blank. Fill it in, or remove the row.", heading)
    return cell


def _merge(first: StudyRecord, others: Iterator[StudyRecord]) -> StudyRecord:
    """One study from its rows in the long form."""
    votes, extra = [], {}
    for part in chain([first], others):
        votes += [(part.line, vote) for vote in part.votes]
        extra.update({tuple(pair.values()): pair for pair in part.fields.pop("extra", ())})
        for name, value in part.fields.items():
            kept = first.fields.setdefault(name, value)
            if kept != value and name != "source_id":
                problem = f"{quoted(value)} contradicts {quoted(kept)} in the same study."
                raise fault(part.line, f"{problem} Make them agree, or correct the id.", name)
    if extra:
        first.fields["extra"] = list(extra.values())
    return first._replace(votes=one_each(votes))
