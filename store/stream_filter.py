"""Which change events reach us, and what is left of each."""

from truetally.store.pipelines import image_expression
from truetally.store.store import Document, Store

WRITES = ["insert", "update", "replace", "delete"]
_HARMLESS = [
    *("createIndexes", "dropIndexes", "startIndexBuild", "commitIndexBuild", "abortIndexBuild"),
    *("shardCollection", "refineCollectionShardKey"),
]


def pipeline(store: Store, folding: bool, routed: bool = False) -> list[Document]:
    watched = [store.source.name, store.tenants.name]
    if store.settings is not None:
        watched.append(store.settings.name)
    guarded = [*watched, store.control.name, store.rows.name, store.revisions.name]
    if folding:
        own = {"ns.coll": store.ledger.name, "operationType": "insert"}
    else:
        own = {"ns.coll": store.revisions.name, "operationType": "update"}
    wanted = [
        {"ns.coll": {"$in": watched}, "operationType": {"$in": WRITES}},
        {"ns.coll": store.control.name, "documentKey._id": {"$in": ["switches", "build"]}},
        own,
        # Rows are only ever inserted in transactions, so this is a restore from a backup.
        {"ns.coll": store.rows.name, "operationType": "insert", "txnNumber": {"$exists": False}},
        {"ns.coll": {"$in": guarded}, "operationType": {"$nin": WRITES + _HARMLESS}},
        # A rename over a collection, $out and convertToCapped name it only here.
        {"to.db": store.database.name, "to.coll": {"$in": guarded}, "operationType": "rename"},
        {"operationType": {"$in": ["dropDatabase", "invalidate"]}},
    ]
    fields: Document = {
        "op": "$operationType",
        "coll": "$ns.coll",
        "id": "$documentKey._id",
        "before": _image_if_present(store, "$fullDocumentBeforeChange"),
        "after": _image_if_present(store, "$fullDocument"),
    }
    if not folding:
        fields["folded"] = "$updateDescription.updatedFields.projection"
    if routed:
        fields["txn"] = {"$cond": ["$lsid", ["$lsid", "$txnNumber"], "$$REMOVE"]}
    return [{"$match": {"$or": wanted}}, {"$project": fields}, {"$changeStreamSplitLargeEvent": {}}]


def _image_if_present(store: Store, field: str) -> Document:
    image = image_expression(store.catalogue, field + ".", store.catalogue.tree)
    return {"$cond": [field, image, "$$REMOVE"]}
