"""Builds one checkpoint. It commits in one transaction, so a crashed build leaves nothing."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from pymongo.errors import PyMongoError

from truetally.core.keys import digest, to_json
from truetally.core.lifecycle import Unprovable
from truetally.core.times import ClusterTime, format_time
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_snapshot_lost
from truetally.mongo.queries import Document, Session
from truetally.reader.snapshots import SnapshotReader
from truetally.reader.tenant_snapshot import TenantSnapshot
from truetally.reader.tenants import TenantReader
from truetally.store import checkpoint_pages, checkpoints, history, jobs
from truetally.store.control import FORMAT_VERSION
from truetally.store.store import Store

# With `source_revision`, what must be equal for a checkpoint to repeat the one before.
_SAME = ("projection_revision", "mode_epoch", "catalogue_version", "context", "pages")
_AUDIT_HOLDS = timedelta(hours=1)


class Draft(NamedTuple):
    """If it repeats the newest checkpoint, `manifest` is that one's."""

    manifest: Document
    is_new: bool
    # Those that are not stored yet, or are stored damaged.
    pages: dict[str, bytes]
    at: ClusterTime
    flags: list[str]

    def write(self, store: Store, session: Session) -> None:
        run_sync(checkpoint_pages.save_pages(store, session, self.manifest["tenant"], self.pages))
        if self.is_new:
            run_sync(checkpoints.add_manifest(store, session, self.manifest))


def draft(store: Store, tenant: str, trigger: str, now: datetime) -> Draft:
    snapshot, blocks = run_sync(_read_blocks(store, tenant))
    controls, folded_at = snapshot.controls, snapshot.cached.folded_at
    packed = history.pack(store, controls, blocks)
    manifest = {
        "_id": digest(to_json([tenant, snapshot.at])),
        "tenant": tenant,
        "as_of": format_time(snapshot.at),
        "source_revision": format_time(snapshot.source_revision),
        "projection_revision": format_time(folded_at) if folded_at else None,
        "mode_epoch": controls.switches.mode_epoch,
        "catalogue_version": store.catalogue.version,
        "configuration_digest": controls.configuration_digest,
        "observed_at": now.isoformat(),
        "format_version": FORMAT_VERSION,
        "trigger": trigger,
        **packed.content,
    }
    manifest["digest"] = history.seal(manifest)
    newest = run_sync(checkpoints.newest_manifest(store, tenant))
    repeated = newest if newest and _repeats(manifest, newest) else None
    whole = run_sync(checkpoint_pages.read_pages(store, tenant, packed.pages))
    lacking = {name: data for name, data in packed.pages.items() if name not in whole}
    return Draft(repeated or manifest, not repeated, lacking, snapshot.at, sorted(controls.flags))


def _repeats(manifest: Document, newest: Document) -> bool:
    if history.fault(newest) or any(manifest[key] != newest[key] for key in _SAME):
        return False
    # Where the source revision is unknown it is `as_of`, and the content alone decides.
    return manifest["source_revision"] in (newest["source_revision"], manifest["as_of"])


async def _read_blocks(store: Store, tenant: str) -> tuple[TenantSnapshot, list[Document]]:
    """History is never corrected, so it is counted from the source, and the rows are checked."""
    snapshot = await _snapshot(store, tenant)
    try:
        targets = await snapshot.every_target(live=True)
        blocks = await snapshot.live_blocks(targets)
        with suppress(Unprovable):
            await snapshot.rows_agree(targets)
        return snapshot, blocks
    except PyMongoError as error:
        if not is_snapshot_lost(error):
            raise
        # The tenant is too large for one snapshot. An audit counts it in ranges instead.
        if not await jobs.is_done_since(store, "audit", tenant, datetime.now(UTC) - _AUDIT_HOLDS):
            await jobs.submit(store, "audit", tenant)
            raise
    snapshot = await _snapshot(store, tenant)
    targets = await snapshot.every_target()
    with suppress(Unprovable):
        return snapshot, await snapshot.stored_blocks(targets)
    return snapshot, await snapshot.live_blocks(targets)


async def _snapshot(store: Store, tenant: str) -> TenantSnapshot:
    """The cursor lives for one build. The projector may use one even where readers may not."""
    snapshots = SnapshotReader(store)
    try:
        snapshot = await TenantReader(store, snapshots, uses_stream=True).current(tenant)
    finally:
        await snapshots.close()
    snapshot.controls.refuse_rewrites(store.catalogue.families)
    return snapshot
