import csv
import io

import openpyxl
import pytest

from truetally.review.files import BulkUpdate, Vote, read_bulk_updates, read_studies

FORMS = ["upload.csv", "wide.csv", "long.csv", "older.csv"]
VOTES = [
    [("Alice", "include"), ("Björn", "include")],
    [("Alice", "exclude"), ("Björn", "include")],
    [],
    [("Björn", "exclude")],
]
WIDE = "StudyId,InvestigatorNames,ScreeningDecisions\n"
LONG = "StudyId,Title,InvestigatorName,ScreeningDecision\n"


def votes_of(studies):
    return [[(vote.screener_name, vote.decision) for vote in study.votes] for study in studies]


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append([int(cell) if cell.isdecimal() else cell for cell in row])
    book.save(file)
    return file.getvalue()


SAVED_AS = {
    "clean": written,
    "Windows-1252": lambda rows: written(rows, delimiter=";").encode("cp1252"),
    "UTF-16": lambda rows: written(rows, delimiter="\t").encode("utf-16"),
    "workbook": lambda rows: workbook(Notes=[["Read me"]], Data=[["My review"], [], *rows]),
    "tabs": lambda rows: written(rows, delimiter="\t"),
    "semicolons": lambda rows: "sep=;\n" + written(rows, delimiter=";"),
    "marked, quoted": lambda rows: "\ufeff" + written(rows, quoting=csv.QUOTE_ALL),
    "carriage returns": lambda rows: written(rows, lineterminator="\r"),
    "title above": lambda rows: written([["Title", "My review"], [], *rows]),
    "empty rows": lambda rows: written([rows[0], [""] * 3, *rows[1:], []]),
    "shouted header": lambda rows: written(
        [[*map(str.upper, rows[0][:3]), *rows[0][3:]], *rows[1:]]
    ),
    "padded": lambda rows: written([[f" {cell} " for cell in row] for row in rows]),
    "trailing separators": lambda rows: written([[*row, "", ""] for row in rows]),
    "row numbers": lambda rows: written([[n or "", *row] for n, row in enumerate(rows)]),
    "repeated header": lambda rows: written([*rows[:2], rows[0], *rows[2:]]),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_votes_however_it_was_saved(samples, read, form, saved_as):
    rows = list(csv.reader((samples / form).read_text("utf-8").splitlines()))
    studies = read(SAVED_AS[saved_as](rows))
    assert votes_of(studies) == VOTES
    assert [each.fields for each in studies] == [s.fields for s in read(written(rows))]


def test_an_upload_row_becomes_document_fields(samples, read):
    assert read((samples / "upload.csv").read_bytes())[0].fields == {
        "title": "Sleep, light and memory in mice",
        "authors": ["Müller, A.", "Okafor, N."],
        "publication_name": "Journal of Examples",
        "abstract": 'We asked "why".',
        "year": 2019,
        "doi": "10.1000/a1",
        "keywords": ["sleep", "light"],
        "pdf_relative_path": "pdf/a1.pdf",
        "custom_id": "A1",
    }


def test_the_long_form_joins_rows_that_lie_apart(samples):
    studies = list(read_studies(samples / "long.csv"))
    assert [study.line for study in studies] == [2, 3, 4, 6]
    assert studies[0].fields == {"source_id": "s-1"}
    assert studies[0].votes == (Vote("i-1", "Alice", "include"), Vote("i-2", "Björn", "include"))


def test_a_blinded_export_names_screeners_by_id(read):
    (study,) = read("StudyId,InvestigatorIds,ScreeningDecisions\ns,i-1,Excluded\n")
    assert study.votes == (Vote("i-1", "i-1", "exclude"),)


@pytest.mark.parametrize("cell", ["1", "1.0", '"1,00"', "1E+00", "INCLUDED", "Include.", "\uff11"])
def test_a_vote_may_be_spelt_as_spreadsheets_do(read, cell):
    assert votes_of(read(f"Title,Alice\nA,{cell}\n")) == [[("Alice", "include")]]


def test_other_columns_are_kept_and_are_not_votes(read):
    (study,) = read(
        "Title,Volume,Remarks,Note: Has PDF,$where,Screener: Final,Year\n"
        "A,1,seen,1,x.y,0,in press\n"
    )
    assert study.votes == (Vote(None, "Final", "exclude"),)
    assert {each["name"]: each["value"] for each in study.fields["extra"]} == {
        "year": "in press",
        "Volume": "1",
        "Remarks": "seen",
        "Has PDF": "1",
        "$where": "x.y",
    }


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('Title,Alice\n"two\nlines",1\nB,Exluded\n', "line 4, column 'Alice': 'Exluded' is not a"),
        ("Title,Alice\nA,Exluded\n", "line 2, column 'Alice': 'Exluded' is not a vote"),
        ("Title,Alice\nA,ask Bo\nB,1\n", "line 2, column 'Alice': 'ask Bo' is not a vote"),
        ("Title,Alice\nA,yes\n", "line 2, column 'Alice': 'yes' is not a vote"),
        ("Title,Reviewer 1\nA,later\n", "column 'Reviewer 1': 'later' is not a vote"),
        ("Title,Year,\nA,2020,1\n", "line 2, column 3: '1' is in a column with no heading"),
        ("Title,Alice,alice\nA,1,0\n", "'alice' has an earlier column"),
        ("Title,Screener_Al_TitleAbstract,Screener_Al_FullText\nA,1,0\n", "has an earlier column"),
        ("Title,Alice,Bo\nA, or B,1,\n", "line 2: the row that starts 'A' has 4 cells"),
        ("Title,Alice,Bo\nA,1\n", "has 2 cells, but the header has 3"),
        ('Title,Alice\nA,1\n"B,1\n', "line 3: a quoted cell is not closed"),
        ("Title,Year,title\nA,1,B\n", "columns 1 and 3 mean the same"),
        ("_id,title,screenings.0.decision\n1,A,include\n", "JSON Lines"),
        ("StudyId,InvestigatorName,Which species?\ns,A,rat\n", "annotation export"),
        ("Title,Alice\nA,1\nTotal,1\n", "line 3: the row 'Total' holds totals"),
        ("Title,Alice\n,1\n", "line 2, column 'Title': the study has no title"),
        ("Title,Alice\n", "holds no studies"),
        ("studyId,customId\ns,c\n", "use the file as a bulk update"),
        ("StudyId,ScreeningDecisions\ns,Included\n", "level of blinding"),
        ("StudyId,InvestigatorName,ScreeningDecison\ns,A,1\n", "no ScreeningDecision"),
        (
            "StudyId,Screener,ScreeningDecision,ScreeningDecisions\ns,A,1,0\n",
            "mean the same",
        ),
        (WIDE + "s,A;B,Included;Exluded\n", "line 2, column 'ScreeningDecisions': 'Exluded'"),
        (WIDE + "s,A;B,Included\n", "lists 2 screeners for the 1 votes"),
        (WIDE + "s,A,\n", "lists 1 screeners for the 0 votes"),
        (WIDE + "s,,Included\n", "has no screener"),
        (WIDE + "s,A;A,1;1\n", "'A' already voted"),
        (WIDE + "s,A,1\nt,,\ns,B,1\n", "line 4, column 'StudyId': the study 's' is also on line 2"),
        (LONG + "s,T,A,1\nt,U,A,1\ns,T,A,0\n", "line 4: 'A' already voted on this study on line 2"),
        (LONG + "s,T,A,1\ns,U,B,1\n", "line 3, column 'title': 'U' contradicts 'T'"),
        (LONG + ",T,A,1\n", "the study id is blank"),
    ],
)
def test_a_faulty_table_is_refused_with_its_place(refusal, content, expected):
    assert expected in refusal(content)


def test_a_blank_update_erases_a_path_or_id_and_leaves_a_vote_alone(samples):
    first, second, _ = read_bulk_updates(samples / "update.csv")
    vote = Vote(None, "Alice", "exclude")
    assert first == BulkUpdate(
        2, "s-1", {"pdf_relative_path": "pdf/new.pdf"}, ("custom_id",), (vote,)
    )
    assert second == BulkUpdate(3, "s-2", {"custom_id": "B2"}, ("pdf_relative_path",), ())


def test_an_absent_update_column_erases_nothing(read):
    updates = read("Study ID;Screener_Alice_FullText\ns;1\n", read_bulk_updates)
    assert updates == [BulkUpdate(2, "s", {}, (), (Vote(None, "Alice", "include"),))]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Title,customId\nA,c\n", "needs a studyId column"),
        ("studyId\ns\n", "no column to update"),
        ("studyId,Title\ns,A\n", "column 'Title': this cannot be updated"),
        ("studyId,pdfRelativPath\ns,a.pdf\n", "line 2, column 'pdfRelativPath': 'a.pdf'"),
        ("studyId,Alice\ns,Exluded\n", "line 2, column 'Alice': 'Exluded' is not a vote"),
        ("TY  - JOUR\nER  -\n", "not a bulk update"),
    ],
)
def test_a_faulty_update_is_refused_with_its_place(refusal, content, expected):
    assert expected in refusal(content, read_bulk_updates)


FLAGGED = "Title,Ann,Ben,Mouse\nA,1,,1\nB,1,0,0\n"


@pytest.mark.parametrize(
    "choices",
    [
        {"screeners": ["ann", "Ben"]},
        {"members": ["Ann", "BEN"], "not_screeners": ["Mouse"]},
        {"members": ["Ann", "Mouse"], "screeners": ["Ben"], "not_screeners": ["Mouse"]},
    ],
)
def test_members_and_options_say_which_columns_are_screeners(read, choices):
    studies = read(FLAGGED, **choices)
    assert votes_of(studies) == [[("Ann", "include")], [("Ann", "include"), ("Ben", "exclude")]]
    assert studies[0].fields["extra"] == [{"name": "Mouse", "value": "1"}]


@pytest.mark.parametrize(
    ("content", "choices", "expected"),
    [
        (FLAGGED, {"members": ["Ann", "Ben"]}, "unclear in 'Mouse'. Name"),
        ("Title,マウス\nA,Included\n", {}, "unclear in 'マウス'"),
        ("Title,Zoe Ray\nA,Exluded\nB,1\nC,0\nD,NA\n", {}, "--screener 'Zoe Ray'"),
        (FLAGGED, {"screeners": ["Anne"]}, "'anne' must be one of the columns"),
        (FLAGGED, {"screeners": ["Ann"], "not_screeners": ["Ann"]}, "in one option"),
        (WIDE[:-1] + ",Ann\ns,A,1,1\n", {"screeners": ["Ann"]}, "Drop --screener"),
    ],
)
def test_doubt_about_a_screener_is_refused_with_the_option(refusal, content, choices, expected):
    assert expected in refusal(content, **choices)


def test_a_file_with_a_decisions_column_has_no_other_votes(read):
    studies = read(WIDE[:-1] + ",Alice,Screener: Bo,Reviewer 2\ns,Cy,0,1,1,1\n")
    assert votes_of(studies) == [[("Cy", "exclude")]]


@pytest.mark.parametrize(
    "content",
    [
        "Title,Art. No.,Cited by,Page count,Issue,Sessions,Sessions\nA,1,0,1,1,8,9\n",
        '"Document Title",Article Citation Count,Patent Citation Count,"Reference Count"\nA,1,0,0',
        'Article Title,"Times Cited, WoS Core",180 Day Usage Count,Number of Pages\nA,0,1,1\n',
        "ORN,UI,TI,AU,YR\n1,7,A,Ito K,2020\n",
        "Title,Reviewer notes,Has PDF,Downloads\nA,later,TRUE,1\nB,,FALSE,12\nC,,,30\n",
    ],
)
def test_the_numbers_of_a_database_export_are_not_votes(read, content):
    first = read(content)[0]
    assert (first.fields["title"], first.votes) == ("A", ())


def test_web_of_science_quotes_nothing_in_its_tab_delimited_file(read):
    content = 'PT\tAU\tTI\tTC\tPY\r\nJ\tAsh, A; Ito, K\t"Why" we sleep\t1\t2020\t\r\n'
    fields = read(content.encode("utf-16"))[0].fields
    assert (fields["title"], fields["authors"]) == ('"Why" we sleep', ["Ash, A", "Ito, K"])


def test_the_long_form_keeps_the_extra_data_of_every_row(read):
    (study,) = read(LONG[:-1] + ",Why\ns,T,A,0,age\ns,T,B,0,dose\ns,T,C,0,age\n")
    assert [pair["value"] for pair in study.fields["extra"]] == ["age", "dose"]


def test_the_report_accounts_for_every_line_and_column(read):
    header = ",Title,Alice,Why,SystematicSearchName\n"
    read(f"My review\n\n{header}1,A,1,,x\n{header}2,B,0,age,x\n")
    assert read.report.if_complete() == {
        "form": "table",
        "encoding": "utf-8",
        "records": 2,
        "votes": {"Alice": 2},
        "columns": {"Title": "title", "Alice": "votes", "Why": "extra"},
        "left_out": {
            "text above the header": {"count": 1, "lines": [1]},
            "repeated header": {"count": 1, "lines": [5]},
            "column 1, which has no heading": {"count": 1, "lines": []},
            "column SystematicSearchName": {"count": 1, "lines": []},
        },
    }


def test_of_two_sheets_of_studies_one_must_be_chosen(read, refusal):
    content = workbook(First=[["Title"], ["A"]], Second=[["Title"], ["1984"]])
    assert "--sheet" in refusal(content)
    assert read(content, sheet="Second")[0].fields == {"title": "1984"}
    assert list(read.report.left_out) == ["sheet First"]


def test_a_workbook_that_unpacks_past_the_limit_is_refused(refusal, monkeypatch):
    monkeypatch.setattr("truetally.review.files.workbook.MAX_WORKBOOK_BYTES", 50_000)
    assert "limit of 50,000" in refusal(workbook(Data=[["Title"], *[["A"]] * 2000]))
