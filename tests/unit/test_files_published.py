import csv
from collections import Counter

import pytest

from truetally.review.files import read_studies


def verdict(study):
    decision, votes = (Counter(v.decision for v in study.votes).most_common(1) or [(None, 0)])[0]
    return decision if votes >= 2 else None


@pytest.mark.parametrize(
    ("name", "studies", "votes", "included", "excluded"),
    [
        ("syrf-screening-2021.csv", 100, 237, 54, 46),
        ("syrf-screening-wide.csv", 189, 13, 0, 1),
        ("syrf-screening-long.csv", 12, 13, 0, 1),
        ("syrf-upload.csv", 189, 0, 0, 0),
    ],
)
def test_syrf_files_give_their_counts(shared_data, name, studies, votes, included, excluded):
    found = list(read_studies(shared_data / name))
    verdicts = Counter(map(verdict, found))
    assert (len(found), sum(len(study.votes) for study in found)) == (studies, votes)
    assert (verdicts["include"], verdicts["exclude"]) == (included, excluded)


def test_each_study_gets_the_verdict_that_syrf_gave_it(shared_data):
    path = shared_data / "syrf-screening-2021.csv"
    with path.open(encoding="utf-8", newline="") as file:
        expected = {row["idStr"]: row["Decision"].lower()[:-1] for row in csv.DictReader(file)}
    assert {each.fields["source_id"]: verdict(each) for each in read_studies(path)} == expected


@pytest.mark.parametrize("name", ["endnote.ris", "scopus.ris", "zotero.ris", "endnote.xml"])
def test_reference_files_give_ten_described_studies(shared_data, name):
    found = list(read_studies(shared_data / name))
    assert len({study.fields["title"] for study in found}) == len(found) == 10
    assert all(study.fields["authors"] and study.fields["year"] > 1980 for study in found)
