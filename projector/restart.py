"""Where the stream starts: at the stored position if that can be trusted, otherwise afresh."""

import logging

from pymongo.errors import OperationFailure

from truetally.core.errors import MissingPrivilege
from truetally.core.times import ClusterTime, to_timestamp
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_denied
from truetally.mongo.queries import Document, Session
from truetally.projector.leader import Leader
from truetally.store import clock, ledger, metrics, schema
from truetally.store.controls import Position
from truetally.store.store import Store
from truetally.store.switches import new_eras
from truetally.store.tenants import read_build

log = logging.getLogger("truetally.projector")


def trusted_position(leader: Leader) -> Position:
    store = leader.store
    run_sync(schema.require_format(store))
    position, build = _read_position(store), run_sync(read_build(store))
    if position.time is None:
        restart(leader, build.cause or "first-start")
    elif not schema.same_identity(build.identity, run_sync(schema.identity(store))):
        restart(leader, "source-changed")
    elif position.time > run_sync(clock.now(store)):
        restart(leader, "foreign-position")
    elif build.definitions != store.catalogue.definitions:
        leader.transact(lambda session: _adopt_definitions(store, session))
    else:
        return position
    leader.needs_repairs.set()
    return _read_position(store)


def restart(leader: Leader, cause: str) -> None:
    """Makes every count Stale and moves the position to now.

    The position is None in between, so nothing can be reconciled or served, and a crash there
    leads here again.
    """
    store = leader.store
    log.info("restarting the stream; all counts will be reconciled", extra={"cause": cause})
    metrics.RESTARTS.labels(cause).inc()
    leader.note_position(0)
    if _read_position(store).time is not None:
        leader.transact(lambda session: _start_eras(store, session, {"cause": cause}, None))
    _restore_setup(store)
    identity, now = run_sync(schema.identity(store)), run_sync(clock.now(store))
    # Settling is not fenced. It is safe if the term outlasted `now`: a successor starts later.
    leader.transact(lambda session: None)
    run_sync(ledger.settle_visible(store, now))
    _forget_future_revisions(store, now)
    build = {"identity": identity, "definitions": store.catalogue.definitions, "cause": cause}
    leader.transact(lambda session: _start_eras(store, session, build, to_timestamp(now)))
    leader.needs_repairs.set()


def _forget_future_revisions(store: Store, now: ClusterTime) -> None:
    """Revisions only rise, so those restored from a cluster with a later clock would stick."""
    future = [{name: {"$gt": to_timestamp(now)}} for name in ("projection", "controls_changed")]
    unset = {"$unset": {"projection": "", "controls_changed": "", "changed": ""}}
    store.revisions.update_many({"$or": future}, unset)


def _restore_setup(store: Store) -> None:
    try:
        run_sync(schema.initialise(store))
    except OperationFailure as error:
        if not is_denied(error):
            raise
        if not schema.has_images(run_sync(schema.collections(store)).get(store.source.name)):
            raise MissingPrivilege(
                f"{store.source.name} has lost its pre- and post-images, and this user may not "
                "turn them on. Reads are live until an administrator runs `truetally init`."
            ) from error


def _start_eras(store: Store, session: Session, build: Document, time: object) -> None:
    families = {*run_sync(read_build(store, session)).eras, *store.catalogue.definitions}
    update = {"$set": {**build, **new_eras(families)}}
    store.control.update_one({"_id": "build"}, update, session=session)
    position = {"$set": {"time": time, "token": None, "controls_changed": time}}
    store.control.update_one({"_id": "position"}, position, session=session)


def _adopt_definitions(store: Store, session: Session) -> None:
    """Only the families that differ lose their rows. That includes those this catalogue lacks."""
    old, new = run_sync(read_build(store, session)).definitions, store.catalogue.definitions
    changed = [name for name in {*old, *new} if old.get(name) != new.get(name)]
    update = {"$set": {"definitions": new, "cause": "definition", **new_eras(changed)}}
    store.control.update_one({"_id": "build"}, update, session=session)
    # The token may name an event that the new catalogue's filter leaves out.
    store.control.update_one({"_id": "position"}, {"$set": {"token": None}}, session=session)


def _read_position(store: Store) -> Position:
    return Position.parse(store.control.find_one({"_id": "position"}))
