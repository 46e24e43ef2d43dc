import json
import socket
import sys

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.sidecar import bearer, refusal
from tests.support.world import eventually

# Each request on its own connection, which any worker may take.
FRESH = {"Connection": "close"}


def total(sidecar, name):
    families = text_string_to_metric_families(sidecar.http.get("/metrics", headers=FRESH).text)
    return sum(it.value for family in families for it in family.samples if it.name == name)


def test_workers_are_all_current_share_metrics_and_stop_cleanly(site, start_sidecar, project):
    sidecar = start_sidecar("--workers", 2)
    children = psutil.Process(sidecar.process.pid).children()
    workers = [it for it in children if "spawn_main" in " ".join(it.cmdline())]
    assert len(workers) == 2
    # A stopped worker accepts nothing, so the other must answer.
    for number, (paused, _) in enumerate([workers, workers[::-1]] * 2):
        site.raw_vote(f"{project}-{number}")
        paused.suspend()
        try:
            bundle = sidecar.query(project, headers=FRESH).json()
            reads = total(sidecar, "truetally_reads_total")
        finally:
            paused.resume()
        assert bundle["blocks"][0]["values"]["started"] == reads == number + 1
    assert project not in sidecar.http.get("/metrics").text

    with sidecar.events(project) as (_, frames):
        eventually(lambda: total(sidecar, "truetally_notification_subscribers") == 1)
        assert sidecar.stop() == 0
        list(frames)
    assert not any(it.is_running() for it in workers)
    assert {json.loads(line)["level"] for line in sidecar.log.splitlines()} == {"info"}


@pytest.mark.slow
def test_workers_stop_when_their_parent_is_killed(start_sidecar, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    sidecar = start_sidecar("--workers", 2)
    children = psutil.Process(sidecar.process.pid).children()
    sidecar.process.kill()

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(has_ended, children)))


def test_one_worker_follows_set_up_limits_answers_and_stops_cleanly(start_sidecar, uri, request):
    sidecar = start_sidecar(uri=uri, max_response_bytes=600, max_subscribers=1)
    assert refusal(sidecar.http.get("/readyz")) == (503, "NotInitialised")
    assert refusal(sidecar.query("p1")) == (503, "NotInitialised")
    request.getfixturevalue("world").add_project(studies=1, enable=False)
    assert sidecar.http.get("/readyz", headers={"Authorization": ""}).json() == {"ok": True}
    assert sidecar.query("p1").json()["fallback_reason"] == "NotEnabled"
    overview = sidecar.query("p1", {"selections": []})
    assert refusal(overview) == (413, "StatisticsResponseCapacityExceeded")
    assert total(sidecar, "truetally_http_requests_total") >= 6
    assert 'route="readyz",status="503"' in sidecar.http.get("/metrics").text

    with sidecar.events("p1") as (_, frames):
        assert sidecar.get("p1", "events", headers=bearer("u2")).status_code == 503
        assert sidecar.stop() == 0
        list(frames)
    assert {json.loads(line)["level"] for line in sidecar.log.splitlines()} == {"info"}


@pytest.fixture
def unused_port():
    """Held by this test, and refusing connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def test_a_lost_database_is_a_503_that_callers_cannot_learn_hosts_from(start_sidecar, unused_port):
    uri = f"mongodb://127.0.0.1:{unused_port}/gone?serverSelectionTimeoutMS=100"
    sidecar = start_sidecar(uri=uri, read_retry_seconds=0.1)
    assert refusal(sidecar.query("p1")) == (503, "StatisticsBundleSnapshotUnavailable")
    ready = sidecar.http.get("/readyz")
    assert refusal(ready) == (503, "ServerUnreachable")
    routes = [sidecar.get("p1", it) for it in ("scopes", "events", "export", "operations")]
    for answer in (ready, sidecar.query("p1"), *routes):
        assert answer.status_code == 503
        assert str(unused_port) not in answer.text
    assert str(unused_port) in sidecar.log


def test_a_port_in_use_gives_the_remedy(site, sidecar, monkeypatch):
    monkeypatch.setenv("TRUETALLY_JWT_SECRET", "x" * 32)
    monkeypatch.setattr("truetally.cli.commands.serve.log_to_stderr", lambda: None)
    refused = site.cli_json("serve", "--port", httpx.URL(sidecar.address).port, exit_code=1)
    assert "Choose another port" in refused["message"]


def test_a_missing_extra_gives_the_remedy(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    for command, extras in (("serve", "sidecar"), ("demo", "local,sidecar")):
        assert (
            f"pip install 'truetally[{extras}]'" in site.cli_json(command, exit_code=1)["message"]
        )
