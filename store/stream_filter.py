"""Which change events reach us, and what is left of each."""

from truetally.core.catalogue import Catalogue
from truetally.mongo.queries import Document
from truetally.store.pipelines import image_expression
from truetally.store.store import Store

_BEFORE, _AFTER = "$fullDocumentBeforeChange", "$fullDocument"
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
    catalogue, is_update = store.catalogue, {"$eq": ["$operationType", "update"]}
    after = image_expression(catalogue, _AFTER + ".", catalogue.tree)
    fields: Document = {
        "op": "$operationType",
        "coll": "$ns.coll",
        "id": "$documentKey._id",
        "before": _if_present(_BEFORE, image_expression(catalogue, _BEFORE + ".", catalogue.tree)),
        "after": _if_present(_AFTER, {"$cond": [is_update, _uncut(catalogue), after]}),
    }
    if not folding:
        fields["folded"] = "$updateDescription.updatedFields.projection"
    if routed:
        fields["txn"] = {"$cond": ["$lsid", ["$lsid", "$txnNumber"], "$$REMOVE"]}
    return [{"$match": {"$or": wanted}}, {"$project": fields}, {"$changeStreamSplitLargeEvent": {}}]


def _if_present(field: str, image: Document) -> Document:
    return {"$cond": [field, image, "$$REMOVE"]}


def _uncut(catalogue: Catalogue) -> Document:
    """The top-level fields that an update's post-image is cut from, in Python.

    The server builds that image from a diff. Where the update moved a field inside an array's
    element, the image holds the field twice. Expressions see the old value, and PyMongo the new.
    """
    paths = filter(None, (*catalogue.tree, catalogue.tenant.path, catalogue.partition))
    return {root: f"{_AFTER}.{root}" for root in (path.partition(".")[0] for path in paths)}
