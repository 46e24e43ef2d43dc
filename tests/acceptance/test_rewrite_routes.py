from tests.support.sidecar import bearer, refusal

REWRITING = 503, "StatisticsInclusionRecalculationInProgress"


def test_a_change_in_passes_is_never_served_half_done(site, sidecar, project):
    def finish(rewrite, project=project, **options):
        body = {"token": rewrite["token"]}
        return sidecar.post(project, f"rewrites/{rewrite['id']}/finish", body, **options)

    wanted = {"key": "recode", "families": ["project-screening"]}
    assert sidecar.post(project, "rewrites", wanted, headers=bearer("u2")).status_code == 404
    first = sidecar.post(project, "rewrites", wanted).json()
    site.raw_vote(f"{project}-0")
    assert refusal(sidecar.query(project)) == REWRITING
    searches = {"selections": [{"metric": "search-population", "scope": "project"}]}
    assert sidecar.query(project, searches).is_success
    assert first["token"] not in sidecar.get(project, "operations").text

    second = sidecar.post(project, "rewrites", wanted).json()
    assert refusal(finish(first)) == refusal(finish({**first, "token": "é"})) == (409, "LeaseLost")
    site.add_project(f"{project}-neighbour", enable=False)
    assert finish(second, f"{project}-neighbour").status_code == 404
    assert finish(second, headers=bearer("u2")).status_code == 404
    assert refusal(sidecar.query(project)) == REWRITING
    site.raw_vote(f"{project}-1")
    for _ in range(2):
        assert finish(second).json()["state"] == "completed"
    assert sidecar.query(project).json()["blocks"][0]["values"]["started"] == 2
    assert refusal(sidecar.post(project, "rewrites", wanted)) == (409, "OperationConflict")


def test_an_operator_aborts_a_rewrite_whose_writer_is_gone(site, sidecar, project):
    opened = sidecar.post(project, "rewrites").json()
    assert site.cli_json("operations", "abort", opened["id"])["state"] == "aborted"
    assert sidecar.query(project).is_success
    late = sidecar.post(project, f"rewrites/{opened['id']}/finish", {"token": opened["token"]})
    assert refusal(late) == (409, "LeaseLost")
