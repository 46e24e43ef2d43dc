"""Operations on a catalogue with ObjectId tenants, nested paths and no settings."""

import pytest
from bson import ObjectId

from truetally.core import Catalogue, Count, Family, Tenant
from truetally.core.errors import DocumentExists, InvalidCatalogue, InvalidCommand
from truetally.hook.operations import Operations
from truetally.projector import Admin
from truetally.reader import SYSTEM, Reader

WEIGHT = Family(
    "weight",
    footprint=["grams"],
    classify=lambda parcel: [Count("grams", parcel["grams"])],
    views={"depot": lambda context: {"grams": context.row().total()}},
)
PARCELS = Catalogue(
    "parcels",
    collection="parcels",
    tenant=Tenant("route.depot", ObjectId),
    partition="route.load",
    families=[WEIGHT],
)
UNPARTITIONED = Catalogue("flat", collection="flat", tenant=Tenant("depot"), families=[WEIGHT])
DEPOT = ObjectId()


@pytest.fixture
def grams(database):
    admin = Admin(database, PARCELS)
    admin.init()
    admin.enable(DEPOT)
    with Reader(database, PARCELS) as reader:
        yield lambda: reader.query(DEPOT, caller=SYSTEM).blocks[0].values["grams"]


def test_the_library_serves_any_catalogue(database, grams):
    seen = []
    operations = Operations(database, PARCELS, on_progress=lambda it: seen.append(grams()))
    operations.import_documents(DEPOT, 7, [{"grams": 10, "route": {"van": n}} for n in range(3)])
    assert (seen, grams()) == ([0, 0], 30)
    assert database.parcels.find_one()["route"] == {"van": 0, "depot": DEPOT, "load": 7}
    with pytest.raises(DocumentExists):
        operations.import_documents(DEPOT, "7", [{"grams": 1}])
    with pytest.raises(InvalidCommand, match=r"route\.depot"):
        operations.import_documents(DEPOT, 8, [{"grams": 1, "route": {"depot": ObjectId()}}])
    operations.bulk_update(DEPOT, {"route.van": {"$gt": 0}}, [{"$set": {"grams": "$route.van"}}])
    assert grams() == 13
    with pytest.raises(InvalidCommand, match="has documents"):
        operations.purge(DEPOT)
    operations.bulk_delete(DEPOT, {})
    operations.purge(DEPOT)
    assert grams() == operations.store.ledger.count_documents({}) == 0


def test_the_command_line_serves_any_catalogue(world, grams, tmp_path):
    def cli(*arguments, **options):
        return world.cli_json(*arguments, "--catalogue", f"{__name__}:PARCELS", **options)

    path = tmp_path / "parcels.jsonl"
    path.write_text('{"grams": 5}\n\n{"grams": {"$numberLong": "6"}}\n')
    assert cli("import", DEPOT, path)["documents"] == 2
    assert cli("import", DEPOT, path, exit_code=1)["error"] == "DocumentExists"
    cli("import", DEPOT, path, "--again")
    cli("fence", "release", DEPOT, cli("fence", "open", DEPOT)["id"])
    assert grams() == 22
    assert "systematic-review" in cli("search", "delete", DEPOT, "x", exit_code=1)["message"]


def test_a_catalogue_with_no_partition_cannot_import(database):
    Admin(database, UNPARTITIONED).init()
    with pytest.raises(InvalidCatalogue, match="no partition"):
        Operations(database, UNPARTITIONED).import_documents("d", "load", [{"grams": 1}])
