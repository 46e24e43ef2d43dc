import json
from datetime import UTC, datetime

import pytest
from bson import ObjectId

from truetally.review.files import read_studies

WHO = {"member_id": "m", "stage_id": "s"}


def test_documents_keep_their_ids_dates_and_arrays_but_not_their_project(samples):
    first, second = read_studies(samples / "studies.jsonl")
    expiry = datetime(2030, 1, 31, 12, tzinfo=UTC)
    assert first.fields == {
        "_id": ObjectId("65e1a0000000000000000001"),
        "title": "Café noise and recall",
        "screenings": [{"member_id": "m1", "stage_id": "s1", "decision": "include"}],
        "reservations": [{"member_id": "m2", "stage_id": "s1", "expires_at": expiry}],
    }
    assert (second.line, second.fields["title"], second.votes) == (2, "$5 a day", ())


def test_canonical_extended_json_is_read(read):
    (study,) = read('{"title":"A","n":{"$numberInt":"3"},"at":{"$date":{"$numberLong":"0"}}}')
    assert study.fields == {"title": "A", "n": 3, "at": datetime(1970, 1, 1, tzinfo=UTC)}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"screenings": [WHO | {"decision": "Exluded"}]}, "'screenings.0.decision': 'Exluded'"),
        ({"screenings": [WHO]}, "'screenings.0.decision': Field required"),
        ({"screenings": "include"}, "should be a valid list"),
        ({"screenings": [1]}, "'screenings.0': 1 is not allowed"),
        ({"Screenings": []}, "Spell it 'screenings'"),
        ({"sessions": [WHO | {"Completed": True}]}, "Spell it 'completed'"),
        ({"sessions": [WHO | {"completed": "yes"}]}, "'sessions.0.completed': 'yes'"),
        ({"sessions": [WHO | {"member_id": {"a": 1}}]}, "'sessions.0.member_id'"),
        ({"answers": [WHO | {"question_id": "q", "version": 0}]}, "'answers.0.version': 0"),
        ({"reservations": [WHO | {"expires_at": "soon"}]}, "'reservations.0.expires_at'"),
        ({"_id": {"$oid": "xyz"}}, "column '_id': {'$oid': 'xyz'} is not Extended JSON"),
        ({"_id": {"$ne": None}}, "is not Extended JSON"),
        ({"at": {"$date": "tomorrow"}}, "{'$date': 'tomorrow'} is not Extended JSON"),
        ({"answers": [WHO | {"question_id": "q", "version": 1e19}]}, "'answers.0.version'"),
        ({"answers": [WHO | {"question_id": "q", "version": True}]}, "'answers.0.version'"),
        ({"big": 2**63}, "MongoDB cannot store this study"),
        ({"a\0b": 1}, "MongoDB cannot store this study"),
    ],
)
def test_a_document_that_could_not_be_counted_is_refused(refusal, fields, expected):
    message = refusal('{"_id": 1, "title": "A"}\n\n' + json.dumps({"title": "B"} | fields))
    assert "line 3" in message
    assert expected in message


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"title": "A"}\n{"title": "B', "line 2, column 13: this is not JSON"),
        ('[{"title": "A"}]', "one whole study on each line"),
        ('{\n  "title": "A"\n}', "one whole study on each line"),
        ('{"level": "info"}', "is not a study"),
    ],
)
def test_other_json_is_refused(refusal, content, expected):
    assert expected in refusal(content)


@pytest.mark.parametrize(
    ("version", "number"), [({"$numberLong": "2"}, 2), (2.0, 2), (2**40, 2**40)]
)
def test_other_types_of_whole_number_and_far_dates_are_valid_in_the_arrays(read, version, number):
    study = {
        "answers": [WHO | {"question_id": "q", "version": version}],
        "reservations": [WHO | {"expires_at": {"$date": {"$numberLong": "1400000000000000"}}}],
    }
    assert read(json.dumps(study))[0].fields["answers"][0]["version"] == number
