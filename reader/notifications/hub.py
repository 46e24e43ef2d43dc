"""Finds what changed for each tenant that has subscribers."""

import os
import time
from collections.abc import Iterable
from functools import partial

from pymongo.errors import OperationFailure

from truetally.core.access import Caller
from truetally.core.catalogue import Catalogue
from truetally.core.lifecycle import FallbackReason, Unprovable
from truetally.core.times import ClusterTime
from truetally.mongo.failures import is_snapshot_lost
from truetally.reader.notifications import changes
from truetally.reader.notifications.audience import Audience
from truetally.reader.notifications.changes import GLOBAL, PROJECT, Changes, Marks, News
from truetally.reader.notifications.poller import Behind, Poller, Topic, advance
from truetally.reader.notifications.subscription import Subscription, parse_id
from truetally.reader.tenants import TenantReader
from truetally.reader.update_log import LoggedRange
from truetally.store.controls import Controls

_POLL_SECONDS = 0.1


class _Tenant(Topic):
    def __init__(self, news: News, cursor_id: object) -> None:
        super().__init__(news.controls.tenant, news.at)
        self.tenant = news.controls.tenant
        self.news = news
        # Set while the tenant is polled for want of a cursor.
        self.marks: Marks | None = None
        # The cursor that it was last followed on.
        self.cursor_id = cursor_id

    def has_lost_cursor(self, logged: LoggedRange) -> bool:
        return self.cursor_id not in (None, logged.buffered.cursor_id)

    def publish(self, at: ClusterTime, controls: Controls, found: Changes) -> None:
        known = self.news.changes
        self.news = News(at, controls, changes.coalesce(known, found) if found else known)
        if found:
            self.wake()


class _Listener:
    """Hears of a tenant's changes under today's permissions. `start` has those to tell first."""

    def __init__(self, catalogue: Catalogue, caller: Caller, start: News, topic: _Tenant) -> None:
        self._audience_under = partial(Audience, catalogue, caller=caller)
        self._audience = self._audience_under(start.controls)
        self._topic = topic
        self._through = start.at
        self._missed = self._audible(start.changes)

    def take(self) -> Changes:
        news, heard = self._topic.news, self._missed
        if news.at > self._through:
            fresh = {key: at for key, at in news.changes.items() if at > self._through}
            if PROJECT in fresh or GLOBAL in fresh:
                self._audience = self._audience_under(news.controls)
            heard = changes.coalesce(heard, self._audible(fresh))
            self._through = news.at
        self._missed = {}
        return heard

    def waiting(self) -> Iterable[str]:
        fresh = (key for key, at in self._topic.news.changes.items() if at > self._through)
        return [*self._missed, *fresh]

    def _audible(self, found: Changes) -> Changes:
        heard = ((self._audience.hears_as(key), at) for key, at in found.items())
        return changes.coalesce(*({key: at} for key, at in heard if key))


class Hub:
    def __init__(self, tenants: TenantReader) -> None:
        self._tenants = tenants
        self._store = tenants.store
        self._poller = Poller(self._store, self._look)
        self.pid = os.getpid()

    async def subscribe(self, tenant: str, caller: Caller, after: str | None) -> Subscription:
        last_id = parse_id(after)
        catalogue = self._store.catalogue
        while True:
            snapshot = await self._tenants.current(tenant)
            now = News(snapshot.at, snapshot.controls, {})
            missed = {} if last_id is None else changes.missed(catalogue, snapshot, last_id)
            listen = partial(_Listener, catalogue, caller, now._replace(changes=missed))
            # A restore may come before the first look, which must then find this cursor gone.
            topic = _Tenant(now, snapshot.cursor_id)
            if subscription := self._poller.join(topic, listen, last_id):
                return subscription

    async def close(self) -> None:
        await self._poller.close()

    async def _look(self, topics: list[_Tenant]) -> float:
        """Returns how long to pause."""
        pause = (await self._store.topology()).poll_seconds
        if self._tenants.uses_stream:
            try:
                logged = await self._tenants.catch_up()
            except Unprovable as unprovable:
                if unprovable.reason is FallbackReason.STREAM_BEHIND:
                    raise Behind from None
            else:
                behind = [it for it in topics if it.news.at < logged.buffered.at]
                await advance(behind, partial(self._follow, logged=logged))
                return pause
        started, now = time.monotonic(), await self._store.now()
        await advance([it for it in topics if it.news.at < now], partial(self._poll, now=now))
        return max(_POLL_SECONDS, time.monotonic() - started)

    async def _follow(self, topic: _Tenant, logged: LoggedRange) -> None:
        after, controls, _ = topic.news
        if topic.marks or after < logged.start or topic.has_lost_cursor(logged):
            return await self._bridge(topic, logged)
        topic.cursor_id = logged.buffered.cursor_id
        updates = logged.updates(topic.tenant, after)
        wider = {
            PROJECT: max((update.controls_changed_at for update in updates), default=0),
            GLOBAL: logged.fleet_changed_at,
        }
        found = {key: at for key, at in wider.items() if at > after}
        if found:
            controls = (await self._tenants.at(topic.tenant, logged)).controls
        if updates:
            found |= changes.in_updates(self._store.catalogue, controls, updates)
        return topic.publish(logged.buffered.at, controls, found)

    async def _bridge(self, topic: _Tenant, logged: LoggedRange) -> None:
        """Crosses a stretch for which the log has no updates."""
        snapshot = await self._tenants.at(topic.tenant, logged)
        found = changes.since(self._store.catalogue, snapshot, topic.news.at)
        # Polls do not see every writer, stored revisions do not see skipped settings, and a
        # restore from a backup changes the counts with no sign but the end of the cursor.
        if (
            topic.marks
            or snapshot.controls.configuration_digest != topic.news.controls.configuration_digest
            or topic.has_lost_cursor(logged)
        ):
            found = {PROJECT: snapshot.at}
        topic.marks, topic.cursor_id = None, logged.buffered.cursor_id
        topic.publish(snapshot.at, snapshot.controls, found)

    async def _poll(self, topic: _Tenant, now: ClusterTime) -> None:
        earlier = topic.marks or await self._marks_at_start(topic)
        topic.marks = marks = await Marks.read(self._store, topic.tenant, now)
        told_through = max(topic.news.changes.get(PROJECT, 0), topic.start)
        key = marks.changed_key(earlier, told_through) if earlier else PROJECT
        topic.publish(now, marks.controls, {key: now} if key else {})

    async def _marks_at_start(self, topic: _Tenant) -> Marks | None:
        try:
            return await Marks.read(self._store, topic.tenant, topic.news.at)
        except OperationFailure as error:
            if not is_snapshot_lost(error):
                raise
            return None
