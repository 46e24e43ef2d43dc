import pytest

from truetally.review.files import read_studies

RIS = "TY  - JOUR\nTI  - A\nER  - \n"
XML = "<xml><records>\n<record><titles><title>{}</title></titles></record></records></xml>"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["ovid.ris", "pubmed.nbib", "endnote.xml", "pubmed.xml"])
def test_every_exporter_gives_the_same_studies(samples, read, name, ending):
    studies = read("\ufeff" + (samples / name).read_text("utf-8").replace("\n", ending))
    assert [[s.fields.get(f) for f in ("title", "authors", "year", "doi")] for s in studies] == [
        ["Sleep, light and memory in mice", ["Müller, A.", "Okafor, N."], 2019, "10.1000/a1"],
        ["Café noise and recall", ["Ito, K."], 2021, None],
    ]


def test_ris_keeps_wrapped_and_repeated_lines(samples):
    first, second = read_studies(samples / "ovid.ris")
    assert (first.line, second.line) == (5, 21)
    assert first.fields["abstract"] == "First part. CI - 95% is text. Second part."
    assert second.fields["keywords"] == ["noise", "recall"]


def test_ris_files_of_different_exporters_can_be_joined(read):
    studies = read(
        f"<1>\n{RIS}\ufeffTY - JOUR\nTI - B\nER - positive\nPY - 2001\nER -\n"
        "ID  - 7\nTY  - JOUR\nTI  - C, title, year\nER  -"
    )
    assert [study.fields["title"] for study in studies] == [
        "A",
        "B ER - positive",
        "C, title, year",
    ]
    assert (studies[1].fields["year"], studies[2].fields["reference_id"]) == (2001, "7")


def test_ris_inside_a_cell_does_not_make_a_table_ris(read):
    (study,) = read(f'Title,Abstract\nB,"pasted:\n{RIS}"\n')
    assert study.fields["title"] == "B"


def test_endnote_gives_the_type_and_the_pdf(samples):
    first, second = read_studies(samples / "endnote.xml")
    assert first.fields["reference_type"] == "Journal Article"
    assert first.fields["pdf_relative_path"] == "pdf/a1.pdf"
    assert (second.line, second.fields["abstract"]) == (9, "Cups & spoons.")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (RIS + "TY  - JOUR\nTI  - B", "line 4: the file ends inside this record"),
        ("TY  - JOUR\nTI  - B\n" + RIS, "line 1: the record has no 'ER  -' line"),
        (RIS + "TI  - B\nER  -\n", "line 4: the record has no 'TY  -' line"),
        (RIS.rstrip("\n") + RIS, "line 3: 'TY  - JOUR' follows 'ER  -'"),
        ("PMID- 1\nTI  - A\n\n" + RIS, "line 4: 'TY  - JOUR' is not a line of PubMed's format"),
        (XML.format("A")[:-8], "the file ends before its XML does"),
        (XML.format("A & B"), "line 2, column 27: the XML is not well formed"),
        ("<html><body>Sign in</body></html>", "XML that starts 'html' is not an export"),
        ("<records><record><F>A</F></record></records>", "has no field of a reference"),
        ("<xml><records/></xml>", "holds no studies"),
        ('<?xml version="1.0" encoding="nonesuch"?><xml/>', "Save the file as UTF-8"),
        ('<!DOCTYPE xml [<!ENTITY a "A">]>' + XML.format("&a;"), "entities are never expanded"),
        ('<!DOCTYPE xml SYSTEM "a.dtd">' + XML.format("&a;"), "entity 'a' is never expanded"),
    ],
)
def test_a_faulty_reference_file_is_refused_with_its_place(refusal, content, expected):
    assert expected in refusal(content)
