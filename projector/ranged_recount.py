"""Recounts a tenant of any size, in bounded memory, and resumes after a kill.

One range of ids at a time is counted at the position and added to staged rows. The fold adds to
those the changes behind the frontier. Once that is at the end, they are what the rows should be.
"""

from collections.abc import Iterator
from functools import partial

from pymongo.errors import PyMongoError

from truetally.core.deltas import RowId
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_snapshot_lost, is_too_large
from truetally.mongo.queries import Session
from truetally.projector.comparison import Comparison, Counts, Superseded, compare, count
from truetally.projector.leader import Leader
from truetally.projector.projection import TooManyRows
from truetally.source.footprints import tenant_filter
from truetally.source.ranges import next_range
from truetally.store import rows, tenants
from truetally.store.recounts import Recount, delete_recount, read_recount, save_recount
from truetally.store.rows import StoredRows, document_id, staged

# The fold waits while a range is counted, so ranges are smaller than a recount in one piece.
_RANGES_PER_PIECE = 5
_ROWS_PER_PAGE = 500


def discard_recount(leader: Leader) -> None:
    """The record goes last, so that an interrupted discard is taken up again."""
    store = leader.store
    if recount := run_sync(read_recount(store)):
        emptied = Recount(recount.tenant, {}, [])
        leader.transact(lambda session: run_sync(save_recount(store, session, emptied)))
        while leader.transact(lambda it: run_sync(rows.delete_staged(store, it, emptied.tenant))):
            pass
        leader.transact(lambda session: run_sync(delete_recount(store, session)))


class RangedRecount:
    def __init__(self, leader: Leader, recount: Recount) -> None:
        self._leader = leader
        self._store = leader.store
        self._recount = recount
        self._size = max(leader.store.config.max_recount_documents // _RANGES_PER_PIECE, 1)

    def comparisons(self) -> Iterator[Comparison]:
        while not self._recount.is_complete and self._recount.versions:
            self._leader.fold_to_now()
            if oversized := self._count_smaller_until_it_fits():
                yield Comparison(self._leader.term.position, {}, {}, oversized)
        for family in self._recount.versions:
            yield from self._pages(family)

    def _count_smaller_until_it_fits(self) -> set[str]:
        try:
            return self._count_next_range()
        except (TooManyRows, PyMongoError) as error:
            is_size = (
                isinstance(error, TooManyRows) or is_snapshot_lost(error) or is_too_large(error)
            )
            if not is_size or self._size == 1:
                raise
            self._size //= 2
            return set()

    def _count_next_range(self) -> set[str]:
        """Returns the families that have outgrown their rows, and are counted no further."""
        store, (tenant, versions, frontier, _) = self._store, self._recount
        with self._leader.term.paused_fold() as position:
            at = position.times.get(store.prefix)
            if at is None:
                raise Superseded
            selector = tenant_filter(store.catalogue, tenant)
            ids = run_sync(next_range(store.source, selector, frontier, self._size, at))
            counted = count(store, tenant, versions, at, ids)
            if len(counted) > store.config.max_fold_rows and self._size > 1:
                raise TooManyRows
            further = Recount(tenant, versions, ids.through, is_complete=not ids.through)
            self._recount = self._leader.transact(partial(self._stage, counted, further))
        return versions.keys() - self._recount.versions.keys()

    def _stage(self, counted: Counts, further: Recount, session: Session) -> Recount:
        store = self._store
        if not run_sync(tenants.has_versions(store, session, further.tenant, further.versions)):
            raise Superseded
        deltas = {row._replace(family=staged(row.family)): it for row, it in counted.items()}
        oversized = {
            name for _, name in run_sync(rows.add_to_rows(store, session, deltas)).oversized
        }
        fitting = {
            name: it for name, it in further.versions.items() if staged(name) not in oversized
        }
        further = further._replace(versions=fitting)
        run_sync(save_recount(store, session, further))
        return further

    def _pages(self, family: str) -> Iterator[Comparison]:
        """Each page reads both sides of its rows in one snapshot."""
        store, tenant = self._store, self._recount.tenant
        after: RowId | None = None
        while True:
            at = run_sync(store.now())
            stored, counted = (
                _as(
                    family, run_sync(rows.read_page(store, tenant, name, after, _ROWS_PER_PAGE, at))
                )
                for name in (family, staged(family))
            )
            full = [page for page in (stored, counted) if len(page) == _ROWS_PER_PAGE]
            after = min(
                (max(page, key=document_id) for page in full), key=document_id, default=None
            )
            stored, counted = _through(after, stored), _through(after, counted)
            yield compare(store, at, stored, {row: it for row, (it, _) in counted.items()})
            if after is None:
                return


def _as(family: str, page: StoredRows) -> StoredRows:
    return {row._replace(family=family): it for row, it in page.items()}


def _through(last: RowId | None, page: StoredRows) -> StoredRows:
    if last is None:
        return page
    return {row: it for row, it in page.items() if document_id(row) <= document_id(last)}
