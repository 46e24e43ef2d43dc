import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import bson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truetally.core.errors import UnreadableFile
from truetally.review.files import read_bulk_updates, read_studies

SAMPLES = sorted((Path(__file__).parents[1] / "support" / "samples").rglob("*.*"))
LONG = "x" * 4_000_001
# The header, one record and the end of a file of each form.
REPEATING = {
    "upload": ("Title,Reviewer 1\n", "Study {0},1\n", ""),
    "wide": ("StudyId,InvestigatorNames,ScreeningDecisions\n", "{0},A;B,1;0\n", ""),
    "long": ("StudyId,InvestigatorName,ScreeningDecision\n", "{0},A,1\n", ""),
    "ris": ("", "TY  - JOUR\nTI  - Study {0}\nER  - \n", ""),
    "xml": ("<xml>", "<record><titles><title>Study {0}</title></titles></record>", "</xml>"),
    "jsonl": ("", '{{"_id": "{0}", "title": "A"}}\n', ""),
}
PAST_A_LIMIT = {
    "line": (lambda: f"Title,Year\n{LONG},1\n", "limit of 4,000,000"),
    "cell": (lambda: 'Title,Year\n"' + ("x" * 999 + "\n") * 4001, "limit of 4,000,000"),
    "ris": (lambda: "TY  - JOUR\n" + ("x" * 999 + "\n") * 4001, "limit of 4,000,000"),
    "pubmed": (lambda: "PMID- 1\n" + (" " * 998 + "x\n") * 4001, "limit of 4,000,000"),
    "xml text": (lambda: f"<xml><record><abstract>{LONG}", "limit of 4,000,000"),
    "xml tag": (lambda: f"<xml a='{LONG}", "limit of 4,000,000"),
    "xml depth": (lambda: "<xml>" + "<a>" * 100_000, "depth"),
    "json depth": (lambda: '{"title":' + "[" * 50 + "]" * 50 + "}", "limit of 50"),
    "json abyss": (lambda: '{"title":' + "[" * 100_000, "this is not JSON"),
    "columns": (lambda: "Title," + ",".join(map(str, range(1000))), "limit of 1,000"),
    "authors": (lambda: "Title,Authors\nA," + "a;" * 50_001, "limit of 50,000"),
    "votes": (
        lambda: REPEATING["long"][0] + "".join(f"s,{n},1\n" for n in range(1001)),
        "limit of 1,000",
    ),
}


def write_many(path, form, count):
    header, record, end = REPEATING[form]
    with path.open("w") as file:
        file.write(header)
        file.writelines(record.format(f"{number:036}") for number in range(count))
        file.write(end)
    return path


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "the file is empty"),
        (b"\xef\xbb\xbf\n \n", "the file is empty"),
        (b"name,price\ntea,3\n", "not an export"),
        (b"PK\x03\x04\x14\x00\x00\x00", "cannot be read as a workbook"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", "--encoding"),
    ],
)
def test_what_is_not_an_export_is_refused(refusal, content, expected):
    assert expected in refusal(content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("rows_before", [0, 5000])
@pytest.mark.parametrize("title", ["Café", "5 µg at 37 °C", "“Škoda” \u2013 €5"])
def test_text_is_intact_wherever_its_first_accent_is(read, encoding, rows_before, title):
    content = "Title,Year\r\n" + f"{'A' * 60},2020\r\n" * rows_before + f"{title},2020\r\n"
    assert read(content.encode(encoding))[-1].fields["title"] == title


def test_an_encoding_can_be_named(read, refusal):
    content = "Title,Year\nA,2020\nWpływ hałasu,2020\n".encode("cp1250")
    assert read(content, encoding="cp1250")[1].fields["title"] == "Wpływ hałasu"
    assert "line 3: this is not utf-8 text" in refusal(content, encoding="utf-8")
    assert "'base64' is no encoding" in refusal(content, encoding="base64")


@pytest.mark.parametrize(("name", "expected"), [("absent", "No such file"), ("", "a folder")])
def test_a_path_that_is_no_file_is_refused(tmp_path, name, expected):
    with pytest.raises(UnreadableFile, match=expected):
        list(read_studies(tmp_path / name))


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_in_few_words(refusal, case):
    content, expected = PAST_A_LIMIT[case]
    message = refusal(content())
    assert expected in message
    assert len(message) < 500


def test_a_record_just_within_the_limit_is_read(read):
    (study,) = read(f"Title,Abstract\nA,{LONG[:-10]}\n")
    assert study.fields["abstract"] == LONG[:-10]


@pytest.mark.parametrize("form", REPEATING)
def test_progress_rises_to_the_size_of_the_file(tmp_path, form):
    path = write_many(tmp_path / "file", form, 8000)
    progress = []
    assert sum(1 for _ in read_studies(path, progress.append)) == 8000
    assert progress == sorted(progress)
    assert progress[0] < progress[-1] == path.stat().st_size


@settings(max_examples=1500)
@given(
    sample=st.sampled_from(SAMPLES),
    at=st.integers(0, 1100),
    cut=st.sampled_from([0, 1, 5, 40, 2000]),
    inserted=st.sampled_from([b"", *(bytes([each]) for each in b'\n\r",;\t<>&{[$ \0\xff1')]),
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(
    tmp_path_factory, sample, at, cut, inserted
):
    content = sample.read_bytes()
    at %= len(content)
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content[:at] + inserted + content[at + cut :])
    with suppress(UnreadableFile):
        assert all(bson.encode(study.fields) for study in read_studies(path))
    with suppress(UnreadableFile):
        assert all(update.study_id for update in read_bulk_updates(path))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("form", REPEATING)
def test_memory_is_flat_from_ten_thousand_to_a_million_records(tmp_path, form):
    program = (
        "import sys, pathlib; from truetally.review.files import read_studies;"
        "print(sum(1 for _ in read_studies(pathlib.Path(sys.argv[1]))));"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peaks_kb = []
    for count in (10_000, 1_000_000):
        path = write_many(tmp_path / "file", form, count)
        found, peak = subprocess.check_output([sys.executable, "-c", program, path]).split()
        assert int(found) == count
        peaks_kb.append(int(peak))
    assert peaks_kb[1] - peaks_kb[0] < 10_000
