"""No tenant, and legacy GUIDs, through the library, the command line and HTTP."""

import json
import subprocess
import sys
from uuid import UUID

import pytest
from click.testing import CliRunner

from examples.syrf import SYRF
from tests.support.sidecar import ROOT, SidecarProcess, bearer, refusal
from tests.support.visits import VISITS
from tests.support.world import SCREENING
from truetally.cli.main import main
from truetally.cli.testing import check_catalogue
from truetally.core import errors
from truetally.hook import Hook
from truetally.hook.operations import Operations
from truetally.reader import SYSTEM, Reader


def command_line(uri, catalogue):
    environment = {"TRUETALLY_URI": uri, "TRUETALLY_CATALOGUE": catalogue}

    def run(*arguments, exit_code=0):
        result = CliRunner().invoke(main, [*arguments, "--json"], env=environment)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout)

    return environment, run


def test_a_catalogue_with_no_tenant_counts_the_whole_collection(database, uri, server_uri):
    environment, run = command_line(uri, "tests.support.visits:VISITS")
    run("init")
    run("enable", "--all")
    database.visits.insert_many([{"page": "a"}, {"_id": {"odd": [1]}, "page": "a"}])
    Hook(database, VISITS).insert({"page": "b"})
    operations = Operations(database, VISITS)
    operations.import_documents("all", "old", [{"page": "c"}, {"page": "d"}])
    operations.bulk_delete("all", {"page": "d"})
    expected = {"a": 2, "b": 1, "c": 1}
    assert database.visits.count_documents(operations.visible_filter("all")) == 4
    with Reader(database, VISITS) as reader:
        stored, live = (reader.query("all", caller=SYSTEM, live=it) for it in (False, True))
        assert (stored.read_source, stored["pages@site"]) == ("Materialized", expected)
        assert live["pages@site"] == expected
        with pytest.raises(errors.StatisticsUnavailable, match="no tenants"):
            reader.query("p1", caller=SYSTEM)
    assert "InParity" in str(run("audit", "all"))
    assert run("query", "all")["blocks"][0]["values"] == expected
    run("checkpoint", "all")
    run("status")
    run("doctor")
    with SidecarProcess(environment) as sidecar:
        answer = sidecar.query("all", {"selections": []}, headers=bearer(tenant="all")).json()
        assert (answer["read_source"], answer["blocks"][0]["values"]) == ("Materialized", expected)
        assert refusal(sidecar.query("all", {"selections": []}))[0] == 404
    check_catalogue(VISITS, [{"page": it} for it in "abab"], uri=server_uri)


def test_a_platform_with_legacy_guids_is_served_and_compares_its_numbers(database, uri):
    environment, run = command_line(uri, "examples.syrf:SYRF")
    platform = [sys.executable, ROOT / "examples" / "syrf_platform.py", uri]
    project = subprocess.check_output(platform, text=True).strip()
    assert database.pmProject.find_one()["_id"][:] == UUID(project).bytes_le
    run("init")
    run("enable", "--all")
    subprocess.check_output(platform)
    answer = run("query", project, SCREENING, "--as", "ben")
    assert (answer["read_source"], answer["blocks"][0]["values"]["total"]) == ("Materialized", 200)
    assert project in str(run("status"))
    run("doctor")
    with Reader(database, SYRF) as reader:
        assert reader.query(UUID(project), caller="ada")[SCREENING]["total"] == 200
    sample = str(ROOT / "tests" / "support" / "samples" / "ovid.ris")
    for arguments in (["import", project, sample], ["project", "delete", project]):
        assert "only reads pmStudy" in run(*arguments, exit_code=1)["message"]

    numbers = {
        "blocks": [{"metric": "project-screening", "scope": "project", "values": {"total": 199}}]
    }
    with SidecarProcess(environment) as sidecar:
        assert sidecar.query(project, headers=bearer("cho")).json()["read_source"] == "Materialized"
        found = sidecar.post(project, "comparisons", numbers, headers=bearer("ada")).json()
        [difference] = found["differences"]
        assert (found["result"], difference["legacy"], difference["ours"]) == ("Mismatch", 199, 200)
        assert (
            refusal(sidecar.post(project, "comparisons", numbers, headers=bearer("ben")))[0] == 404
        )
        empty = sidecar.post(project, "comparisons", {"blocks": []}, headers=bearer("ada"))
        assert refusal(empty) == (422, "InvalidSelection")
