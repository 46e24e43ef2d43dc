"""What the validators of deploy/check.sh cannot know: that these files fit the product."""

import re
import shlex
from pathlib import Path

import click
import yaml

from truetally.cli.main import main

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
MANIFESTS = [
    manifest
    for path in DEPLOY.glob("kubernetes/*.yaml")
    for manifest in yaml.safe_load_all(path.read_text())
]
PODS = [it["spec"]["template"]["spec"] for it in MANIFESTS if it["kind"] == "Deployment"]
UNITS = [
    shlex.split(re.search(r"^ExecStart=(.*)", path.read_text(), re.MULTILINE)[1])[1:]
    for path in DEPLOY.glob("systemd/*.service")
]


def options_of(command_line):
    name, *arguments = command_line
    return main.get_command(click.Context(main), name).make_context(name, arguments).params


def test_every_command_line_is_one_that_the_program_takes():
    lines = [service["command"] for service in SERVICES.values() if "build" in service] + UNITS
    assert len(lines) == 5 and all(map(options_of, lines))
    for [container] in (pod["containers"] for pod in PODS):
        options = options_of(container["args"])
        assert container["ports"][0]["containerPort"] == options.get(
            "port", options.get("metrics_port")
        )


def test_nothing_is_published_beyond_loopback_and_no_secret_has_a_default():
    ports = [port for service in SERVICES.values() for port in service.get("ports", ())]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)
    for options in map(options_of, UNITS):
        assert options.get("host", options.get("metrics_host")) == "127.0.0.1"
    assert {it["spec"]["type"] for it in MANIFESTS if it["kind"] == "Service"} == {"ClusterIP"}
    assert ":?" in SERVICES["sidecar"]["environment"]["TRUETALLY_JWT_SECRET"]
    for pod in PODS:
        assert pod["securityContext"]["runAsNonRoot"]
        assert all("valueFrom" in variable for variable in pod["containers"][0]["env"])


def test_the_runbook_covers_every_alert():
    [group] = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"]
    covered = set(re.findall(r"`(Truetally\w+)`", (ROOT / "docs/runbook.md").read_text()))
    assert covered == {rule["alert"] for rule in group["rules"]}
