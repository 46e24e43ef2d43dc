import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.support.sidecar import SCREENING, bearer

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
    checks.negative_data_rejection,
]


@pytest.fixture(scope="module")
def api(site, sidecar):
    site.add_project("described", studies=5)
    example = [{"$match": {"search_id": "x1"}}, {"$sortByCount": "$project_id"}]
    site.admin.create_rollup("described", "studies", example, ["project_id"])
    return schemathesis.openapi.from_url(f"{sidecar.address}/openapi.json")


def test_the_description_names_every_route_and_its_token(sidecar):
    paths = sidecar.http.get("/openapi.json").json()["paths"]
    named = {path.removeprefix("/api/projects/{project}/statistics/") for path in paths}
    assert named >= {"current/query", "history/query", "history/{checkpoint}/query", "events"}
    assert named >= {"/api/rollups", "/api/rollups/{name}/query", "/api/rollups/{name}/events"}
    assert all(it["security"] for path in paths.values() for it in path.values())


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_generated_requests_get_the_described_answers(api, sidecar, mode):
    statuses = set()
    for result in api.get_all_operations():
        operation = result.ok()

        @settings(max_examples=8, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode))
        def check(case):
            # A stream that opens never ends, and a spoilt project id is the point of its case.
            if not case.path.endswith("/events") and not _spoils_path(case):
                for name in {"project", "name"} & set(case.path_parameters or ()):
                    case.path_parameters[name] = "described"
            if mode.is_positive and isinstance(case.body, dict) and case.body.get("selections"):
                case.body.update(SCREENING)
            response = case.call_and_validate(headers=bearer(rollups=["described"]), checks=CHECKS)
            statuses.add(response.status_code)

        check()
    assert statuses >= ({200, 201, 202, 404} if mode.is_positive else {422})


def _spoils_path(case):
    return any(
        "path" in str(place).lower() and part.mode.is_negative
        for place, part in case.meta.components.items()
    )
