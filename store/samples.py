"""Each family's sample footprints, which a process classifies again before it trusts the rows.

They are documents of the control collection. A small one holds each family's mark, which changes
with its samples, so a process reads and classifies them only once.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from bson import ObjectId

from truetally.core.catalogue import Catalogue
from truetally.core.classifier import Image
from truetally.core.samples import Sample, agrees, new_samples
from truetally.core.times import ClusterTime
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, listed, read_at
from truetally.store.control import Build, read_build, start_builds
from truetally.store.store import Store

MARKS = "samples"
WITHOUT_SAMPLES = {"samples": {"$exists": False}}


@dataclass
class _LastSeen:
    """The lease holder's last sight of them, which spares most folds a read."""

    samples: dict[str, list[Sample]] = field(default_factory=dict)
    build_ids: Mapping[str, object] = field(default_factory=dict)


# By family, the mark last checked and whether this process agreed.
type _Verdicts = dict[str, tuple[object, bool]]

_LAST_SEEN: WeakKeyDictionary[Store, _LastSeen] = WeakKeyDictionary()
# No two sets of samples have the same mark, so all readers of a catalogue can share verdicts.
_VERDICTS: WeakKeyDictionary[Catalogue, dict[str, _Verdicts]] = WeakKeyDictionary()


def _last_seen(store: Store) -> _LastSeen:
    return _LAST_SEEN.get(store) or _LAST_SEEN.setdefault(store, _LastSeen())


def _verdicts(store: Store) -> _Verdicts:
    return _VERDICTS.setdefault(store.catalogue, {}).setdefault(store.control.full_name, {})


def current_marks(marks: Document | None, build_ids: Mapping[str, object]) -> dict[str, object]:
    """By family. The samples of an earlier build say nothing about this one's rows."""
    found = ((name, (marks or {}).get(name)) for name in build_ids)
    return {name: it["mark"] for name, it in found if it and it["build"] == build_ids[name]}


def known_to_differ(store: Store, marks: Mapping[str, object]) -> set[str]:
    verdicts = _verdicts(store)
    return {name for name, mark in marks.items() if verdicts.get(name) == (mark, False)}


async def any_differs(store: Store, marks: Mapping[str, object], at: ClusterTime) -> bool:
    """Whether this process classifies a sample of these families otherwise than their rows did."""
    verdicts = _verdicts(store)
    known = {name: verdicts.get(name, (None, True)) for name in marks}
    if unchecked := [name for name, (mark, _) in known.items() if mark != marks[name]]:
        found = await read_at(store.control, [{"$match": _of(unchecked)}], at)
        for name, samples in _parsed(found).items():
            is_same = await store.driver.compute(agrees, store.catalogue, name, samples)
            known[name] = verdicts[name] = marks[name], is_same
    return not all(is_same for _, is_same in known.values())


async def rebuild_differing(store: Store, session: Session) -> bool:
    """For the lease holder: starts a new build of each family that it classifies otherwise."""
    stored, _ = await _read(store, session)
    differing = [name for name, it in stored.items() if not agrees(store.catalogue, name, it)]
    if differing:
        await start_builds(store, session, differing, cause="definition")
    return bool(differing)


async def add_samples(
    store: Store, session: Session, images: Sequence[Image], build: Build | None = None
) -> None:
    """For the lease holder, no later than it writes rows. Stores those that there is room for.

    A claim passes the `build`, since it may be the first of a new one.
    """
    catalogue, seen = store.catalogue, _last_seen(store)
    is_seen = build is None or build.ids == seen.build_ids
    if is_seen and not any(
        new_samples(catalogue, name, seen.samples.get(name, ()), images)
        for name in catalogue.definitions
    ):
        return
    samples, build_ids = await _read(store, session)
    for name, known in samples.items():
        if added := new_samples(catalogue, name, known, images):
            await _write(store, session, name, build_ids.get(name), [*known, *added])


async def remove_samples_of(store: Store, session: Session, tenant: str) -> None:
    selector, removal = {"samples.tenant": tenant}, {"$pull": {"samples": {"tenant": tenant}}}
    await maybe_await(store.control.update_many(selector, removal, session=session))


async def _read(
    store: Store, session: Session
) -> tuple[dict[str, list[Sample]], Mapping[str, object]]:
    """Of every stored family in its current build, and those builds."""
    names, build_ids = store.catalogue.definitions, (await read_build(store, session)).ids
    found = await listed(store.control.find(_of(names), session=session))
    current = _parsed(it for it in found if it["build"] == build_ids.get(it["family"]))
    seen, samples = _last_seen(store), {name: current.get(name, []) for name in names}
    seen.samples, seen.build_ids = samples, build_ids
    return samples, build_ids


async def _write(
    store: Store, session: Session, family: str, build_id: object, samples: list[Sample]
) -> None:
    document = {"family": family, "build": build_id, "samples": [it._asdict() for it in samples]}
    mark = {"$set": {family: {"build": build_id, "mark": ObjectId()}}}
    control = store.control
    await maybe_await(control.replace_one({"_id": _id(family)}, document, True, session=session))
    await maybe_await(control.update_one({"_id": MARKS}, mark, True, session=session))


def _parsed(documents: Iterable[Document]) -> dict[str, list[Sample]]:
    return {it["family"]: [Sample(**sample) for sample in it["samples"]] for it in documents}


def _of(families: Collection[str]) -> dict[str, Any]:
    return {"_id": {"$in": list(map(_id, families))}}


def _id(family: str) -> str:
    return f"{MARKS}:{family}"
