import re
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages

import httpx
import pytest
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from tests.support.world import eventually, vote
from truetally.cli.local.process import free_port
from truetally.mongo.driver import run_sync
from truetally.projector.administration.gauges import GAUGES, ROLLUP_GAUGES, DatabaseGauges
from truetally.projector.health import Health
from truetally.store import schema
from truetally.store.bounds import BOUNDS
from truetally.store.operations import open_fence

ROOT = Path(__file__).resolve().parents[2]
SUFFIXES = {"counter": ["_total"], "histogram": ["", "_bucket", "_sum", "_count"], "gauge": [""]}


def samples(families):
    found = [it for each in families for it in each.samples]
    assert all(it.labels.pop("catalogue", "review") == "review" for it in found)
    return {(it.name, *it.labels.values()): it.value for it in found}


def scrape(port):
    try:
        text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    except httpx.TransportError:
        return {}
    return samples(text_string_to_metric_families(text))


def named_in(path):
    return set(re.findall(r"\btruetally_[a-z_]+", path.read_text()))


@pytest.fixture(scope="module")
def exported():
    """Each metric of any process, with the names of its series."""
    for package in map(
        import_module, ("truetally.hook", "truetally.projector", "truetally.reader")
    ):
        for module in walk_packages(package.__path__, package.__name__ + "."):
            import_module(module.name)
    kinds = {it.name: it.type for it in REGISTRY.collect() if it.name.startswith("truetally_")}
    kinds.update(
        {
            f"truetally_{name}": "gauge"
            for name in (*GAUGES, *ROLLUP_GAUGES, "leader", "lag_seconds")
        }
    )
    return [[name + suffix for suffix in SUFFIXES[kind]] for name, kind in kinds.items()]


@pytest.mark.parametrize("path", ["deploy/prometheus/alerts.yaml", "deploy/grafana/dashboard.json"])
def test_every_metric_that_the_deployment_names_exists(exported, path):
    named = named_in(ROOT / path)
    assert named and not named - {name for series in exported for name in series}


def test_the_manual_lists_exactly_the_metrics_that_exist(exported):
    assert named_in(ROOT / "docs/metrics.md") == {series[0] for series in exported}


def test_only_the_leader_exports_the_database_gauges(world):
    world.add_project("secret-name", studies=2)
    ports = free_port(), free_port()
    for port in ports:
        world.spawn("run", "--metrics-port", port)
        found = eventually(lambda port=port: scrape(port))
        if port == ports[0]:
            eventually(lambda port=port: scrape(port).get(("truetally_leader",)))
    wanted = {f"truetally_{name}" for name in (*GAUGES, "lag_seconds")}
    assert found[("truetally_leader",)] == 0 and not wanted & {name for name, *_ in found}
    if run_sync(world.store.topology()).is_sharded:
        wanted.remove("truetally_oplog_headroom_seconds")
    eventually(lambda: wanted <= {name for name, *_ in scrape(ports[0])})
    assert "secret-name" not in str(scrape(ports[0]))


@pytest.fixture
def measure(world):
    def measure():
        health = Health(30)
        health.is_leader = True
        gauges = DatabaseGauges(world.store, [world.store], health)
        gauges.measure_what_is_due()
        return samples(gauges.collect())

    return measure


def test_gauges_follow_the_database_and_are_absent_when_unknown(world, measure):
    assert ("truetally_oplog_headroom_seconds",) not in measure()
    for project in ("p1", "p2"):
        world.add_project(project, studies=2)
    for study in ("p1-0", "p1-1", "p2-0"):
        world.hook.update(study, {"$push": {"screenings": vote("m1", "include")}})
    run_sync(open_fence(world.store, "p1"))
    run_sync(open_fence(world.store, "p2", seconds=0.001))
    found = measure()
    names = ("open_operations", "open_fences", "abandoned_operations")
    assert [found[(f"truetally_{name}",)] for name in names] == [2, 2, 1]
    assert found[("truetally_pending_entries",)] == 3
    assert found["truetally_projects", "Fresh"] == 2
    assert found["truetally_ceiling_used", "ledger", "max_pending_entries"] == 2
    assert found["truetally_ceiling_limit", "ledger", "max_receipts"] == 100_000
    assert found["truetally_ceiling_used", "rows", "max_row_buckets"] > 0
    world.store.control.delete_one({"_id": "format"})
    assert ("truetally_projects", "Fresh") not in measure()


def test_every_collection_has_a_stated_bound_and_a_metric(measure):
    found, manual = measure(), (ROOT / "docs/metrics.md").read_text()
    assert BOUNDS.keys() == schema.INDEXES.keys()
    for name, bound in BOUNDS.items():
        assert f"| `{name}` | {bound.rule}" in manual
        assert ("truetally_storage_bytes", name) in found
        if "expire" in bound.rule:
            assert found["truetally_storage_retention_seconds", name] > 0
        for ceiling in bound.ceilings:
            assert ("truetally_ceiling_used", name, ceiling.setting) in found
