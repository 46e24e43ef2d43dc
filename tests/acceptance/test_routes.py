import csv
import io
import socket
from urllib.parse import quote

import httpx
import pytest

from tests.acceptance.conftest import ORIGIN
from tests.support.sidecar import SCREENING, bearer, refusal, route
from tests.support.world import eventually
from truetally.mongo.driver import run_sync
from truetally.store.operations.claims import Claim, claim

UNAVAILABLE = 404, "StatisticsUnavailable"
INVALID = 422, "InvalidSelection"
TOO_LARGE = 413, "StatisticsSelectionCapacityExceeded"
[ONE] = SCREENING["selections"]


def started(bundle):
    return bundle["blocks"][0]["values"]["started"]


def finished(sidecar, accepted):
    assert accepted.status_code == 202
    place = accepted.headers["location"]
    job = eventually(lambda: (it := sidecar.http.get(place).json())["state"] == "done" and it)
    assert job["id"] == accepted.json()["id"]
    return job


def checkpoints(sidecar, project, **options):
    return sidecar.post(project, "history/query", {**SCREENING, **options}).json()


def test_a_query_answers_as_the_library_does(site, sidecar, project):
    site.raw_vote(f"{project}-0")
    response = sidecar.query(project, {"selections": [ONE, ONE], "consumer": "overview"})
    expected = site.stored(project, [ONE]).to_dict()
    assert response.headers["cache-control"] == "no-store"
    assert response.json().keys() == expected.keys()
    assert response.json()["blocks"] == expected["blocks"]
    assert response.json()["read_source"] == "Materialized"
    assert len(sidecar.query(project, {"selections": []}).json()["blocks"]) == 6


def test_no_read_misses_the_raw_write_before_it(site, sidecar):
    site.add_project("busy", studies=1000)
    sources = set()
    for number in range(1000):
        site.raw_vote(f"busy-{number}")
        bundle = sidecar.query("busy").json()
        assert started(bundle) == number + 1
        sources.add(bundle["read_source"])
    assert "Materialized" in sources


@pytest.mark.parametrize("name", ["a/statistics/history", "试验 %2F?#\r\n"])
def test_a_project_id_may_hold_any_text(site, sidecar, name):
    site.add_project(name, studies=3)
    assert sidecar.query(name).json()["blocks"][0]["values"]["total"] == 3
    assert finished(sidecar, sidecar.post(name, "audits"))["project"] == name
    assert quote(name, safe="") in sidecar.get(name, "export").headers["content-disposition"]


def test_unknown_foreign_and_forbidden_look_alike(sidecar, project):
    def member(key):
        return {"selections": [{"metric": "reviewer-screening", "scope": f"membership:{key}"}]}

    reviewer = bearer("u2")
    assert sidecar.query(project, member("m2"), headers=reviewer).status_code == 200
    refused = [
        sidecar.query("no such project"),
        sidecar.http.post("/api/projects/%FF/statistics/current/query", json=SCREENING),
        sidecar.query(project, member("nobody")),
        sidecar.query(project, member("m3"), headers=reviewer),
        sidecar.post(project, "history/query", member("m3"), headers=reviewer),
        sidecar.post(project, "history/unknown/query", SCREENING),
        sidecar.get(project, "jobs/unknown"),
        sidecar.query(project, headers=bearer("stranger")),
        *(sidecar.get(project, it, headers=bearer("stranger")) for it in ("scopes", "events")),
        *(sidecar.get(project, it, headers=reviewer) for it in ("export", "operations")),
        *(
            sidecar.post(project, it, headers=reviewer)
            for it in ("audits", "rebuilds", "checkpoints", "fences", "fences/any/release")
        ),
    ]
    assert set(map(refusal, refused)) == {UNAVAILABLE}
    assert len({response.content for response in refused}) == 1


@pytest.mark.parametrize("rest", ["current/query", "history/query", "history/any/query"])
def test_a_malformed_body_is_refused(sidecar, rest):
    for body in (
        b"",
        b"{",
        b"[]",
        b"{}",
        b"\xff",
        b'{"selections": ["project-screening@project"]}',
        b'{"selections": [{"metric": "project-screening"}]}',
        b'{"selections": [{"metric": "no-such", "scope": "project"}]}',
        b'{"selections": [{"metric": "project-screening", "scope": "stage:s1"}]}',
        b'{"selections": [{"metric": "\\ud800", "scope": {"$ne": 1}}]}',
        b'{"selections": [], "consumer": 1}',
        b'{"selections": [], "selection": []}',
        b'"' + b'[\\"' * 40_000,
    ):
        assert refusal(sidecar.post("any", rest, content=body)) == INVALID, body[:80]
    nested = sidecar.post("any", rest, content=b"[" * 60_000 + b"]" * 60_000)
    assert refusal(nested) == INVALID
    assert "levels deep" in nested.json()["message"]


def test_a_request_at_each_limit_is_answered_and_one_past_it_is_not(sidecar, project):
    def padded(size):
        return b'{"selections": []}'.ljust(size)

    def pages(count, limit):
        scopes = [f"project-question:{number}" for number in range(count)]
        selections = [{"metric": "question-answers", "scope": scope} for scope in scopes]
        return sidecar.post(project, "history/query", {"selections": selections, "limit": limit})

    assert sidecar.query(project, {"selections": [ONE] * 100}).status_code == 200
    assert refusal(sidecar.query(project, {"selections": [ONE] * 101})) == TOO_LARGE
    long_keys = [{"metric": "stage-annotation", "scope": "stage:" + "[" * 33_000}]
    assert refusal(sidecar.query(project, {"selections": long_keys})) == UNAVAILABLE
    assert refusal(sidecar.query(project, {"selections": long_keys * 2})) == TOO_LARGE
    for rest in ("current/query", "history/query"):
        assert sidecar.post(project, rest, content=padded(128 << 10)).status_code == 200
        assert refusal(sidecar.post(project, rest, content=padded((128 << 10) + 1))) == TOO_LARGE
    assert pages(20, 50).status_code == 200
    for response in (pages(1, 51), pages(21, 50)):
        assert refusal(response) == (413, "StatisticsHistoryPageCapacityExceeded")
    assert refusal(pages(1, 0)) == INVALID


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (b"Content-Length: 1000000000\r\n\r\n", b"413"),
        (
            b"Transfer-Encoding: chunked\r\n\r\n" + (b"8000\r\n" + b" " * 0x8000 + b"\r\n") * 5,
            b"413",
        ),
        (b"Long: ".ljust(64 << 10, b"a"), b"400"),
    ],
    ids=["declared", "chunked", "headers"],
)
def test_an_oversized_request_is_refused_before_it_ends(sidecar, ending, status):
    address = httpx.URL(sidecar.address)
    head = f"POST {route('any', 'current/query')} HTTP/1.1\r\nHost: test\r\n"
    head += f"Authorization: {bearer()['Authorization']}\r\n"
    with socket.create_connection((address.host, address.port), 60) as connection:
        connection.sendall(head.encode() + ending)
        assert connection.recv(1000).split()[1] == status


def test_unknown_routes_and_methods_are_errors_of_the_same_shape(sidecar):
    for path in ("/docs", "/redoc", "/static/../app.py", route("any", "current/query/")):
        assert refusal(sidecar.http.get(path)) == (404, "NotFound")
    wrong = sidecar.get("any", "current/query")
    assert refusal(wrong) == (405, "MethodNotAllowed")
    assert wrong.headers["allow"] == "POST"


def test_a_rewrite_makes_reads_wait(site, sidecar, project):
    run_sync(claim(site.store, Claim("rewrite", project, effect="unavailable"), 600))
    response = sidecar.query(project)
    assert refusal(response) == (503, "StatisticsInclusionRecalculationInProgress")
    assert response.headers["retry-after"] == "1"


def test_history_is_paged_and_a_damaged_checkpoint_is_gone(site, sidecar, project):
    eventually(lambda: checkpoints(sidecar, project)["items"])
    site.raw_vote(f"{project}-0")
    finished(sidecar, sidecar.post(project, "checkpoints"))
    newest = checkpoints(sidecar, project, limit=1)
    older = checkpoints(sidecar, project, cursor=newest["next_cursor"])
    assert (started(newest["items"][0]), started(older["items"][-1])) == (1, 0)
    assert refusal(sidecar.post(project, "history/query", {**SCREENING, "cursor": "x"})) == INVALID

    key = newest["items"][0]["checkpoint_id"]
    one = sidecar.post(project, f"history/{key}/query", SCREENING).json()
    assert (one["read_source"], started(one)) == ("MaterializedCheckpoint", 1)
    site.store.own("checkpoints").update_one({"_id": key}, {"$set": {"mode_epoch": 99}})
    gone = sidecar.post(project, f"history/{key}/query", SCREENING)
    assert refusal(gone) == (410, "HistoryCheckpointUnavailable")
    assert (gone.json()["checkpoint_id"], gone.json()["reason"]) == (key, "damaged")
    assert checkpoints(sidecar, project)["items"][0]["reason"] == "damaged"


def test_a_job_is_polled_by_its_own_projects_admins(site, sidecar, project):
    audit = finished(sidecar, sidecar.post(project, "audits"))
    assert {it["result"] for it in audit["result"]["families"].values()} == {"InParity"}
    assert finished(sidecar, sidecar.post(project, "rebuilds"))["kind"] == "rebuild"
    site.add_project("other", enable=False)
    assert refusal(sidecar.get("other", f"jobs/{audit['id']}")) == UNAVAILABLE
    assert refusal(sidecar.get(project, f"jobs/{audit['id']}", headers=bearer("u2"))) == UNAVAILABLE


def test_scopes_are_those_that_the_caller_may_read(sidecar, project):
    owner, reviewer = (
        sidecar.get(project, "scopes", headers=bearer(it)).json() for it in ("u1", "u2")
    )
    assert (owner["is_admin"], reviewer["is_admin"]) == (True, False)
    assert "membership:m3" in owner["labels"]
    assert "membership:m3" not in reviewer["labels"]
    for subject, scopes, status in (("u2", reviewer, 200), ("u2", owner, 404), ("u1", owner, 200)):
        body = {"selections": scopes["selections"]}
        assert sidecar.query(project, body, headers=bearer(subject)).status_code == status


def test_an_export_is_a_file(sidecar, project):
    table = sidecar.get(project, "export")
    assert table.headers["content-type"].startswith("text/csv")
    rows = list(csv.reader(io.StringIO(table.text)))
    assert any({"project-screening", "total", "10"} <= set(row) for row in rows)
    assert sidecar.get(project, "export?format=json").json()["blocks"]
    assert refusal(sidecar.get(project, "export?format=xls")) == INVALID


def test_reads_are_live_between_opening_and_releasing_a_fence(site, sidecar, project):
    opened = sidecar.post(project, "fences", {"key": "nightly", "seconds": 600})
    assert opened.status_code == 201
    fence = opened.json()["id"]
    assert sidecar.post(project, "fences", {"key": "nightly"}).json()["id"] == fence
    assert refusal(sidecar.post(project, "fences")) == (409, "FamilyFenced")
    assert [it["id"] for it in sidecar.get(project, "operations").json()["items"]] == [fence]
    site.raw_vote(f"{project}-0")
    live = sidecar.query(project).json()
    assert (live["fallback_reason"], started(live)) == ("FamilyFenced", 1)

    site.add_project("neighbour", enable=False)
    assert sidecar.post("neighbour", f"fences/{fence}/release").status_code == 404
    assert sidecar.post("neighbour", "fences", {"key": "nightly"}).status_code == 201
    for _ in range(2):
        assert sidecar.post(project, f"fences/{fence}/release").json()["finished_at"]
    eventually(lambda: sidecar.query(project).json()["read_source"] == "Materialized")


def test_only_listed_origins_may_read_answers_and_errors(sidecar):
    header = "access-control-allow-origin"
    asking = {"Access-Control-Request-Method": "POST"}
    asking["Access-Control-Request-Headers"] = "authorization, content-type"
    path = route("any", "current/query")
    assert sidecar.http.options(path, headers={"Origin": ORIGIN, **asking}).is_success
    assert sidecar.query("any", headers={"Origin": ORIGIN}).headers[header] == ORIGIN
    assert header not in sidecar.query("any", headers={"Origin": "https://example.com"}).headers
