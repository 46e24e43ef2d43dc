from itertools import permutations

import pytest

from truetally.review.files import read_studies

RIS = "TY  - JOUR\nTI  - A\nER  - \n"
WOS = (
    "FN Clarivate\nVR 1.0\nPT J\nAU Ash, A\n   Birch, B\nTI Noise and\n   recall\n"
    "DE noise; short-term\n   memory\nPY 2020\nDI 10.1000/a1\nTC 1\nER\n\nEF\n"
)
OVID = (
    "<1. >\nVN  - Ovid Technologies\nUI  - 7\nTI  - Light\nAU  - Ito K.\n"
    "AB  - Aim: one.\n\nMethod: two.\nYR  - 2018\n\n<2>\nUI  - 8\nTI  - Sleep\n"
)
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


def test_web_of_science_and_ovid_give_their_fields(read):
    assert read(WOS)[0].fields == {
        "title": "Noise and recall",
        "authors": ["Ash, A", "Birch, B"],
        "year": 2020,
        "doi": "10.1000/a1",
        "reference_type": "J",
        "keywords": ["noise", "short-term memory"],
    }
    assert read(OVID)[0].fields == {
        "title": "Light",
        "authors": ["Ito K."],
        "abstract": "Aim: one. Method: two.",
        "year": 2018,
        "reference_id": "7",
    }


def test_tagged_files_can_be_joined_in_any_order(read):
    titles = {
        RIS: ["A"],
        RIS.replace(" ", "\xa0"): ["A"],
        WOS: ["Noise and recall"],
        OVID: ["Light", "Sleep"],
        "PMID- 1\nTI  - P\n": ["P"],
    }
    for parts in permutations(titles):
        found = [study.fields["title"] for study in read("\n\ufeff".join(parts))]
        assert found == [title for part in parts for title in titles[part]]


def test_lines_and_tags_that_are_not_kept_are_reported(read):
    read("Provider: X\n\nTY  - JOUR\nTI  - A\nN1  - Seen\nUR  - a\nUR  - b\nER  -\nA stray title\n")
    assert read.report.if_complete()["left_out"] == {
        "text outside any record": {"count": 2, "lines": [1, 9]},
        "tag N1": {"count": 1, "lines": []},
        "tag UR": {"count": 1, "lines": []},
    }
    read(XML.format("A").replace("</record>", "<pages>7</pages></record><note>B</note>"))
    assert list(read.report.left_out) == ["tag pages", "text outside any record"]


def test_an_outside_dtd_is_never_read(read, tmp_path):
    (tmp_path / "a.dtd").write_text('<!ENTITY a "expanded">')
    (study,) = read(f'<!DOCTYPE xml SYSTEM "{tmp_path}/a.dtd">' + XML.format("&a;"))
    assert study.fields["title"] == "&a;"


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
        ("TY  - JOUR\nTI  - B\n" + RIS, "line 1: the record has no 'ER' line"),
        (RIS + "ty  - JOUR\nti  - B\ner  -\n", "line 6: 'er  -' belongs to a record that cannot"),
        (RIS + "@article{b,\n title={B}}\n", "line 4: '@article{b,' belongs to a record"),
        ("PMID- 1\nTI  - A\n\nTI  - B\nER  - \n", "line 5: 'ER  -' belongs to a record"),
        ("PMID- 1\nTI  \u2013 A\n", "line 2: 'TI  \u2013 A' is not in PubMed's format"),
        ("PT J\nTI A\n" + WOS, "line 1: the record has no 'ER' line"),
        (WOS + "PT J\nTI B\n", "the file ends inside this record"),
        (RIS.rstrip("\n") + RIS, "line 3: 'TY  - JOUR' follows 'ER  -'"),
        (XML.format("A")[:-8], "line 2: the XML is not well formed"),
        (XML.format("A & B"), "line 2: the XML is not well formed"),
        ("<html><body>Sign in</body></html>", "XML that starts 'html' is not an export"),
        ("<records><record><F>A</F></record></records>", "has no field of a reference"),
        ("<xml><records/></xml>", "holds no studies"),
        ('<?xml version="1.0" encoding="nonesuch"?><xml/>', "nonesuch"),
        ('<!DOCTYPE xml [<!ENTITY a "A">]>' + XML.format("&a;"), "entities are never expanded"),
    ],
)
def test_a_faulty_reference_file_is_refused_with_its_place(refusal, content, expected):
    assert expected in refusal(content)
