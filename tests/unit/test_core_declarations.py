"""Tenants, catalogues, selections and the names that `truetally.core` exports."""

import re
from pathlib import Path
from uuid import UUID

import pytest
from bson import Binary

import truetally.core
from truetally.core import (
    Catalogue,
    Family,
    InvalidCatalogue,
    InvalidSelection,
    Selection,
    StatisticsUnavailable,
    Tenant,
    TruetallyError,
    scope_of,
)

GUID = UUID("00112233-4455-6677-8899-aabbccddeeff")
STORED = {
    "standard": Binary(bytes.fromhex("00112233445566778899aabbccddeeff"), 4),
    "csharpLegacy": Binary(bytes.fromhex("33221100554477668899aabbccddeeff"), 3),
    "javaLegacy": Binary(bytes.fromhex("7766554433221100ffeeddccbbaa9988"), 3),
    "pythonLegacy": Binary(bytes.fromhex("00112233445566778899aabbccddeeff"), 3),
}
FAMILY = Family("f", classify=list, views={"all": dict, "pair:A:B": dict})


def catalogue(*families, **options):
    return Catalogue("c", collection="c", families=families or [FAMILY], **options)


@pytest.mark.parametrize("representation", STORED)
def test_a_uuid_is_spelled_as_its_writer_spells_it(representation):
    tenant, stored = Tenant("t", UUID, uuid_representation=representation), STORED[representation]
    assert tenant.value(str(GUID)) == stored
    assert {tenant.text(it) for it in (GUID, str(GUID), stored)} == {str(GUID)}
    assert [it for it in STORED.values() if tenant.of(it) == str(GUID)] == [stored]
    assert tenant.of(Binary(b"short", stored.subtype)) is None


def test_each_way_to_find_the_tenant_is_another_definition():
    tenants = [None, Tenant("_id"), *(Tenant("t", UUID, uuid_representation=it) for it in STORED)]
    assert len({catalogue(tenant=it).definitions["f"] for it in tenants}) == len(tenants)


def test_with_no_tenant_every_document_belongs_to_all():
    tenant = catalogue().tenant
    assert {tenant.of(None), tenant.of([1]), tenant.text(None), tenant.text("all")} == {"all"}
    with pytest.raises(StatisticsUnavailable, match="no tenants"):
        tenant.text("p1")


@pytest.mark.parametrize(
    ("declare", "complaint"),
    [
        (lambda: Tenant("t", float), "type is one of"),
        (lambda: Tenant("t", UUID, uuid_representation="csharp"), "csharpLegacy"),
        (lambda: Tenant("t", str, uuid_representation="javaLegacy"), "type is UUID"),
        (lambda: Family("a b", classify=list, views={}), "cannot be a name"),
        (lambda: Family("f", classify=list, footprint="state", views={}), "list of field paths"),
        (lambda: Family("f", views={}), "`classify`"),
        (lambda: catalogue(FAMILY, FAMILY), "its own name"),
        (lambda: catalogue(Family("g", uses=[FAMILY], views={})), "Add that to `families`"),
        (lambda: catalogue(Family("f", classify=list, views={"a": dict, "a:B": dict})), "two a"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused_with_its_remedy(declare, complaint):
    with pytest.raises(InvalidCatalogue, match=complaint):
        declare()


def test_a_scope_carries_any_text_in_its_arguments():
    arguments = ("a:b%3A", "c:d")
    assert catalogue().resolve(Selection("f", scope_of("pair", arguments))).arguments == arguments


@pytest.mark.parametrize(
    ("selection", "choices"),
    [(("g", "all"), "f"), (("f", "pair:a"), "all, pair:A:B"), (("f", "all:x"), "all, pair:A:B")],
)
def test_an_unknown_selection_lists_the_choices(selection, choices):
    with pytest.raises(InvalidSelection, match=f"Choose from: {choices}."):
        catalogue().resolve(Selection(*selection))


def test_every_documented_error_is_exported_with_its_status():
    page = (Path(__file__).parents[2] / "docs" / "errors.md").read_text()
    documented = re.findall(r"^\| `(\w+)` \| (\d{3}) \|", page, re.MULTILINE)
    assert len(documented) > 30
    for name, status in documented:
        assert name in truetally.core.__all__
        error = getattr(truetally.core, name)
        assert issubclass(error, TruetallyError)
        assert error.http_status == int(status)
