from pathlib import Path

import pytest
from click.testing import CliRunner

from truetally.cli.main import main
from truetally.review.cli import COMMANDS

ORDERS = "examples.orders:ORDERS"


def test_members_are_managed_from_the_command_line(world):
    def may_read():
        return world.cli("query", "p1", "--as", "ada@example.org").exit_code == 0

    world.add_project(studies=1, enable=False)
    assert "reads nothing" in world.cli("member", "add", "p1", "ada", "--name", "[b]Ada").stdout
    assert not may_read()
    world.cli_json("member", "change", "p1", "ada", "--investigator", "ada@example.org")
    assert may_read()
    world.cli_json("member", "deactivate", "p1", "ada")
    assert not may_read()
    assert world.cli("member", "list", "p1").stdout.split()[-5:] == [
        *("ada", "[b]Ada", "ada@example.org", "reviewer", "no")
    ]
    assert world.cli_json("member", "activate", "p1", "ada")["active"] is True
    assert may_read()
    for arguments, error in [
        (("add", "p1", "ada"), "DocumentExists"),
        (("add", "misspelt", "bo"), "DocumentNotFound"),
        (("change", "p1", "ada"), "InvalidCommand"),
        (("deactivate", "p1", "bo"), "InvalidCommand"),
        (("list", "misspelt"), "DocumentNotFound"),
        (("add", "p1", "bo", "--catalogue", ORDERS), "InvalidCatalogue"),
    ]:
        assert world.cli_json("member", *arguments, exit_code=1)["error"] == error


@pytest.mark.parametrize(
    ("catalogue", "is_listed"),
    [(None, True), ("truetally.review:CATALOGUE", True), (ORDERS, False), ("no.such:thing", False)],
)
def test_the_reviews_commands_are_listed_only_with_its_catalogue(catalogue, is_listed):
    listing = CliRunner().invoke(main, ["--help"], env={"TRUETALLY_CATALOGUE": catalogue}).stdout
    assert "\n  purge " in listing
    assert {f"\n  {name} " in listing for name in COMMANDS} == {is_listed}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_has_help_and_is_in_the_manual(name):
    assert f"{name} [OPTIONS]" in CliRunner().invoke(main, [name, "--help"]).stdout
    assert f"`{name}`" in (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
