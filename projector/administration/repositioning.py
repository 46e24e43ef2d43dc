"""Moves the position by hand.

Wherever it lands, every count is Stale and is recounted, so the events that the move skips or
repeats never reach an answer.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import orjson
from pymongo.errors import OperationFailure

from truetally.core.errors import InvalidCommand
from truetally.core.times import SECOND, ClusterTime, parse_time, to_timestamp
from truetally.mongo.cursor import token_time
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import Code, is_denied
from truetally.mongo.queries import Document, Session
from truetally.projector.administration.position import describe_time, read_time
from truetally.projector.administration.server import wall_clock
from truetally.projector.leader import Leader
from truetally.store import control, ledger, position, tenants
from truetally.store.store import Store
from truetally.store.transactions import transact

CAUSE = "position-moved"

_TOKEN = re.compile(r"82(?:[0-9A-F]{2}){9,4096}", re.IGNORECASE)
_CLUSTER_TIME = re.compile(r"[0-9]{9,10}(?:\.[0-9]{1,10})?")
_CHECK_SECONDS = 30.0
# A high-water mark is a bare time. A longer token also names a collection and an event.
_LONGEST_MARK = 48
_IDS: list[Document] = [{"$project": {"_id": 1}}]
_LOST = "The oplog no longer reaches back that far."
_FOREIGN = "The token is damaged, or is from another database or server."


def resolve(store: Store, text: str) -> ClusterTime:
    """The past time that a token or a time names, once the server has agreed to resume there."""
    text, now = text.strip(), run_sync(store.now())
    token = _token(text)
    at = token_time(token) if token else _time(text)
    # An idle server's cluster time stands still, so a past second can be ahead of it.
    if at > now and at % SECOND == 0 and at // SECOND <= wall_clock(store):
        at = now
    if at > now:
        raise InvalidCommand(
            f"{describe_time(at)['utc']} is in the future for this server, so it is mistyped or "
            "from another one. Give a past time, or run `truetally token reset`."
        )
    with _refusals_explained():
        if token:
            store.database.watch(_IDS, resume_after=token, max_await_time_ms=1).close()
        events = _event_tokens(store, at)
        # Resuming proves little: the server misses a token's event only once a later one comes.
        if token and len(token["_data"]) > _LONGEST_MARK:
            # The fragments of a split event differ from it in the last byte.
            if not any(token["_data"].startswith(it[:-2]) for it in events):
                raise _cannot_resume(_FOREIGN)
        else:
            next(events, None)
    return at


def plan(store: Store, target: ClusterTime | None) -> Document:
    """None stands for the time at which the projector next opens the stream."""
    return {
        "from": describe_time(read_time(store)),
        "to": describe_time(target or run_sync(store.now())),
        "projects_to_recount": run_sync(tenants.count_not_disabled(store)),
    }


def move(store: Store, target: ClusterTime | None) -> None:
    # Taking a free lease ends any transaction that its last holder died in.
    if leader := Leader.elect(store, CAUSE):
        leader.resign()
    if target is not None:
        # A jump would leave entries pending for ever. In new builds, only a recount that
        # includes them can be served, so they are settled first and a crash here is harmless.
        now = run_sync(store.now())
        _start_over(store, None)
        run_sync(ledger.settle_visible(store, now))
    _start_over(store, target)


def _start_over(store: Store, at: ClusterTime | None) -> None:
    async def work(session: Session) -> None:
        await position.end_term(store, session)
        await position.set_time(store, session, store.prefix, at)
        await control.start_builds(store, session, cause=CAUSE)

    run_sync(transact(store, work))


def _token(text: str) -> Document | None:
    with suppress(orjson.JSONDecodeError, TypeError, KeyError):
        text = str(orjson.loads(text)["_data"])
    return {"_data": text.upper()} if _TOKEN.fullmatch(text) else None


def _time(text: str) -> ClusterTime:
    with suppress(ValueError, OverflowError):
        if _CLUSTER_TIME.fullmatch(text):
            at = parse_time(text)
        else:
            given = datetime.fromisoformat(text)
            at = int(given.replace(tzinfo=given.tzinfo or UTC).timestamp()) * SECOND
        if SECOND <= at < SECOND * SECOND:
            return at
    raise InvalidCommand(
        f"{text!r:.80} is neither a resume token nor a time. Give a token or a time as "
        "`truetally token show` prints them, or a date such as 2030-01-31T12:00:00Z."
    )


def _event_tokens(store: Store, at: ClusterTime) -> Iterator[str]:
    """Those of this database's events at one time."""
    deadline = time.monotonic() + _CHECK_SECONDS
    # Through a router, some shard may still hold events of the token's own time.
    end = at + 1 if run_sync(store.topology()).is_sharded else at
    with store.database.watch(
        _IDS,
        start_at_operation_time=to_timestamp(at),
        show_expanded_events=True,
        max_await_time_ms=50,
    ) as stream:
        while stream.alive and time.monotonic() < deadline:
            event = stream.try_next()
            reached = token_time(stream.resume_token) if stream.resume_token else 0
            if event and token_time(event["_id"]) == at:
                yield event["_id"]["_data"]
            elif reached >= end:
                return


@contextmanager
def _refusals_explained() -> Iterator[None]:
    try:
        yield
    except OperationFailure as error:
        if is_denied(error):
            raise
        is_lost = error.code == Code.CHANGE_STREAM_HISTORY_LOST
        raise _cannot_resume(_LOST if is_lost else _FOREIGN) from error


def _cannot_resume(why: str) -> InvalidCommand:
    return InvalidCommand(
        f"The server cannot resume there. {why} Nothing was changed. "
        "`truetally token reset` restarts from now."
    )
