"""How far a recount in ranges has come. A catalogue has at most one, in its control collection."""

from typing import NamedTuple

from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Session
from truetally.source.ranges import Bound, IdRange
from truetally.store.store import Store

_RECOUNT = {"_id": "recount"}


class Recount(NamedTuple):
    """The tenant's staged rows hold the documents in `counted`, as they are at the position.

    It stays valid while each family has the state version that is noted here.
    """

    tenant: str
    versions: dict[str, int]
    frontier: Bound
    is_complete: bool = False

    @property
    def counted(self) -> IdRange | None:
        """None before the first range."""
        return IdRange([], self.frontier) if self.frontier or self.is_complete else None


async def read_recount(store: Store) -> Recount | None:
    found = await maybe_await(store.control.find_one(_RECOUNT, {"_id": 0}))
    return Recount(**found) if found else None


async def save_recount(store: Store, session: Session, recount: Recount) -> None:
    await maybe_await(store.control.replace_one(_RECOUNT, recount._asdict(), True, session=session))


async def delete_recount(store: Store, session: Session) -> None:
    await maybe_await(store.control.delete_one(_RECOUNT, session=session))
