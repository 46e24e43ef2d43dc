"""The manual's examples run, and its reference tables are complete."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.manual import follow, steps_of
from truetally.cli.main import COMMANDS
from truetally.core import errors
from truetally.core.lifecycle import FallbackReason
from truetally.store.config import Config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def examples(name, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", page(name), re.DOTALL | re.MULTILINE)
    assert found
    return "\n".join(found)


def run(command, uri):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "TRUETALLY_URI": uri, "PATH": path}
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("name", ["library", "guarantees", "errors", "your-own-catalogue"])
def test_the_python_examples_run(name, uri, tmp_path):
    (tmp_path / "example.py").write_text(examples(name, "python"))
    assert run([sys.executable, tmp_path / "example.py"], uri) == ""


def test_the_orders_walk_through_runs(uri):
    assert (ROOT / "examples" / "orders.py").read_text() in page("your-own-catalogue")
    output = run(["bash", "-ec", examples("your-own-catalogue", "sh")], uri)
    assert "Materialized" in output and "paid.revenue_cents" in output and "InParity" in output


def test_the_existing_platform_walk_through_runs(uri):
    output = run(["bash", "-ec", examples("existing-platform", "sh")], uri)
    assert "Materialized" in output and "InParity" in output
    assert run([sys.executable, "-c", examples("existing-platform", "python")], uri) == ""


def test_the_rollups_walk_through_runs(uri, tmp_path):
    output = run(["bash", "-ec", examples("rollups", "sh")], uri)
    assert "Materialized, from the rollup sales" in output and "InParity" in output
    (tmp_path / "example.py").write_text(examples("rollups", "python"))
    assert run([sys.executable, tmp_path / "example.py"], uri) == ""


@pytest.mark.parametrize("name", ["../README", "tutorial", "review-tutorial", "fastapi", "django"])
def test_a_page_can_be_followed(name, uri, tmp_path):
    follow(steps_of(page(name)), uri, tmp_path, has_random_figures=name != "review-tutorial")


def test_every_error_and_fallback_reason_is_listed():
    reference = page("errors")
    for error in errors.TruetallyError.__subclasses__():
        assert f"| `{error.__name__}` | {error.http_status} |" in reference
    assert [reason for reason in FallbackReason if f"`{reason}`" not in reference] == []


def test_every_setting_and_command_is_listed():
    assert [name for name in Config.model_fields if f"`{name}`" not in page("configuration")] == []
    assert [name for name in COMMANDS if f"`{name}" not in page("cli")] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []
