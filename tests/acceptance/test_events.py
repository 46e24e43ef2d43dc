import time

from prometheus_client.parser import text_string_to_metric_families

from tests.support.sidecar import bearer, refusal
from tests.support.world import eventually


def test_a_raw_write_is_announced_without_counts(site, sidecar, project):
    before = sidecar.query(project).json()["as_of"]
    with sidecar.events(project) as (_, frames):
        site.raw_vote(f"{project}-0")
        frame = next(it for it in frames if it["data"]["family"] == "project-screening")
    assert frame["data"].keys() == {"revision", "scope", "family"}
    assert (
        before < frame["id"] == frame["data"]["revision"] <= sidecar.query(project).json()["as_of"]
    )


def test_a_reconnect_tells_of_what_happened_meanwhile(site, sidecar, project):
    with sidecar.events(project) as (last_id, _):
        pass
    before = site.now()
    site.raw_vote(f"{project}-0")
    with sidecar.events(project, {"Last-Event-ID": last_id}) as (first_id, frames):
        assert first_id == last_id
        assert any(frame["id"] > before for frame in frames)
    garbled = sidecar.get(project, "events", headers={"Last-Event-ID": "yesterday"})
    assert refusal(garbled) == (422, "InvalidSelection")


def test_a_removed_member_hears_nothing_more(site, sidecar, project):
    with sidecar.events(project, bearer("u2")) as (_, frames):
        before = site.now()
        site.projects.update_one({"_id": project}, {"$pull": {"members": {"id": "m2"}}})
        site.raw_vote(f"{project}-0")
        assert [frame for frame in frames if frame["id"] > before] == []
    assert sidecar.get(project, "events", headers=bearer("u2")).status_code == 404


def test_a_stream_ends_with_its_token_which_is_then_refused(sidecar, project):
    expiry = int(time.time()) + 3
    headers = bearer(exp=expiry)
    with sidecar.events(project, headers) as (_, frames):
        list(frames)
    assert time.time() > expiry - 0.1
    eventually(lambda: time.time() > expiry)
    assert refusal(sidecar.query(project, headers=headers)) == (401, "Unauthenticated")


def test_a_client_that_leaves_frees_its_place(sidecar, project):
    def subscribers():
        families = text_string_to_metric_families(sidecar.http.get("/metrics").text)
        return next(it.samples[0].value for it in families if it.name.endswith("_subscribers"))

    with sidecar.events(project):
        eventually(lambda: subscribers() == 1)
    eventually(lambda: subscribers() == 0)
