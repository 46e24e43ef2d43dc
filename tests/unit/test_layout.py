"""Only store/ touches Truetally's own collections. The import-linter contracts hold the rest."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ["cli", "core", "hook", "mongo", "projector", "reader", "review", "rollup", "source"]
# The attributes of a store that are collections of ours, and the method that gives any other.
OWN = {"control", "tenants", "revisions", "rows", "ledger", "jobs", "projector", "own"}


def trees(*folders):
    for path in sorted(it for folder in folders for it in (ROOT / folder).rglob("*.py")):
        yield path.relative_to(ROOT), ast.parse(path.read_text())


# Functions of store/ that hand out a collection.
ACCESSORS = {
    node.name
    for _, tree in trees("store")
    for node in ast.walk(tree)
    if isinstance(node, ast.FunctionDef)
    and node.returns
    and ast.unparse(node.returns).startswith("Collection[")
}


def is_store(node):
    return ast.unparse(node).endswith("store")


def is_own_collection(node):
    if isinstance(node, ast.Attribute):
        return node.attr in OWN and is_store(node.value)
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func).rpartition(".")[2]
        return name in ACCESSORS and any(map(is_store, node.args[:1]))
    if isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith("database"):
        name = ast.unparse(node.slice)
        return any(it in name for it in ("prefix", "truetally", "PROJECTOR", "ROLLUPS", ".rows"))
    return False


def touches(tree):
    """The lines that use a collection of ours for more than its name."""
    nodes = list(ast.walk(tree))
    named = [it.value for it in nodes if isinstance(it, ast.Attribute) and it.attr == "name"]
    return sorted({it.lineno for it in nodes if is_own_collection(it) and it not in named})


def test_only_store_touches_our_collections():
    assert [f"{path}:{line}" for path, tree in trees(*FOLDERS) for line in touches(tree)] == []


@pytest.mark.parametrize(
    "code",
    [
        "self._store.ledger.find_one()",
        "read_at(store.rows, [], at)",
        "leader.store.own('jobs').drop()",
        "records(store).find()",
        "store.database[store.prefix + 'rows'].find()",
    ],
)
def test_the_rule_sees_each_way_of_reaching_one(code):
    assert touches(ast.parse(code)) == [1]
