"""Which change events the server sends, and the little that is left of each."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from truetally.mongo.queries import Document

WRITES = ("insert", "update", "replace", "delete")

# Commands that change no document and keep the collection's identity.
_HARMLESS = (
    *("createIndexes", "dropIndexes", "startIndexBuild", "commitIndexBuild", "abortIndexBuild"),
    *("shardCollection", "refineCollectionShardKey", "modify"),
)
_AFTER_ROOT = {"$slice": ["$$names", 1, 200]}
_UPDATED_PATHS = {
    "$concatArrays": [
        {
            "$map": {
                "input": {"$objectToArray": "$updateDescription.updatedFields"},
                "in": "$$this.k",
            }
        },
        {"$ifNull": ["$updateDescription.removedFields", []]},
        {"$ifNull": ["$updateDescription.truncatedArrays.field", []]},
    ]
}


class Watch(NamedTuple):
    """The events of one collection that somebody needs. Its drop or replacement always comes.

    An update matters only if it touches one of `paths`; with None, all do. `condition` narrows
    the writes further. `carries` are paths into the change event whose values come with it.
    `owner` is a path whose updates are marked. The documents of a collection that `is_counted`
    are read at two snapshots; the others' events are only signals.
    """

    collection: str
    paths: frozenset[str] | None = None
    operations: tuple[str, ...] = WRITES
    condition: tuple[tuple[str, object], ...] = ()
    carries: tuple[str, ...] = ()
    owner: str | None = None
    is_counted: bool = True


def carried_paths(watches: Iterable[Watch]) -> list[str]:
    """In the order of an event's `carried` values."""
    return sorted({path for watch in watches for path in watch.carries})


def stages(database: str, watches: Sequence[Watch], with_images: bool) -> list[Document]:
    """What follows `$changeStream`."""
    names = sorted({watch.collection for watch in watches})
    # The server tries each of these on every write of a large transaction, our own folds included.
    writes = {repr(it): it for it in map(_writes_of, watches)}
    wanted = [
        *writes.values(),
        {"ns.coll": {"$in": names}, "operationType": {"$nin": [*WRITES, *_HARMLESS]}},
        # A rename over a collection, $out and convertToCapped name it only here.
        {"to.db": database, "to.coll": {"$in": names}, "operationType": "rename"},
        {"operationType": {"$in": ["dropDatabase", "invalidate"]}},
    ]
    fields: Document = {
        "op": "$operationType",
        "coll": "$ns.coll",
        "key": {"_id": "$documentKey._id"},
        "to": "$to.coll",
        **{f"carried{index}": f"${path}" for index, path in enumerate(carried_paths(watches))},
    }
    if owners := {watch.owner for watch in watches if watch.owner}:
        fields["moves"] = {"$cond": [_updates(owners), True, "$$REMOVE"]}
    if with_images:
        fields.update(before="$fullDocumentBeforeChange", session="$lsid")
    # The first stage alone can be applied to the oplog, before an event is built.
    return [{"$match": {"$or": wanted}}, *_without_idle_updates(watches), {"$project": fields}]


def _writes_of(watch: Watch) -> Document:
    selector = {"ns.coll": watch.collection, "operationType": {"$in": watch.operations}}
    return {**selector, **dict(watch.condition)}


def _without_idle_updates(watches: Sequence[Watch]) -> list[Document]:
    whole = {it.collection for it in watches if it.paths is None and "update" in it.operations}
    paths: dict[str, set[str]] = {}
    for watch in watches:
        if watch.paths is not None and watch.collection not in whole:
            paths.setdefault(watch.collection, set()).update(watch.paths)
    idle = [
        {"$and": [{"$eq": ["$ns.coll", {"$literal": name}]}, {"$not": _updates(read)}]}
        for name, read in paths.items()
    ]
    is_idle = {"$and": [{"$eq": ["$operationType", "update"]}, {"$or": idle}]}
    return [{"$redact": {"$cond": [is_idle, "$$PRUNE", "$$KEEP"]}}] if idle else []


def _updates(paths: set[str]) -> Document:
    """Whether the event is an update that may change the value at one of the paths.

    Paths are compared by their first two names, leaving out positions in arrays. A regular
    expression would fail on a name that is not valid UTF-8, and so end the stream.
    """
    split = [path.split(".") for path in paths]
    whole = {names[0] for names in split if len(names) == 1 or names[1][0].isdigit()}
    parts = {tuple(names[:2]) for names in split if names[0] not in whole}
    is_name = {"$or": [{"$lt": ["$$this", "0"]}, {"$gte": ["$$this", ":"]}]}
    first_two = {
        "$concatArrays": [
            ["$$root"],
            {"$filter": {"input": _AFTER_ROOT, "cond": is_name, "limit": 1}},
        ]
    }
    touches_part = {"$in": [first_two, {"$literal": sorted({*parts, *(it[:1] for it in parts)})}]}
    touches = {"$or": [{"$in": ["$$root", {"$literal": sorted(whole)}]}, touches_part]}
    of_names = {"$let": {"vars": {"root": {"$first": "$$names"}}, "in": touches}}
    of_path = {"$let": {"vars": {"names": {"$split": ["$$this", "."]}}, "in": of_names}}
    touched = {"$anyElementTrue": [{"$map": {"input": _UPDATED_PATHS, "in": of_path}}]}
    return {"$cond": [{"$eq": ["$operationType", "update"]}, touched, False]}
