"""Brings what format 1 stored up to the present format.

Ledger, history and operations stay as they are. The position moves to the document that the whole
database shares. Rows are recounted, since format 1 let a tenant's rows run ahead of the position.
"""

from pymongo.errors import OperationFailure

from truetally.core.times import from_timestamp
from truetally.mongo.driver import maybe_await
from truetally.mongo.failures import Code
from truetally.mongo.queries import Document, Session
from truetally.store import control, position, schema
from truetally.store.store import Store
from truetally.store.transactions import transact

_INSTALLED = {"_id": "installed"}


async def upgrade(store: Store) -> bool:
    """Returns whether there was anything to do.

    A projector of format 1 can commit nothing once its position is gone. Its readers see the build
    change, read the stamp again, and refuse.
    """

    async def work(session: Session) -> bool:
        stamp = {"_id": "format", "version": 1}
        newer = {"$set": {"version": control.FORMAT_VERSION}}
        result = await maybe_await(store.control.update_one(stamp, newer, session=session))
        if not result.matched_count:
            return False
        old = await maybe_await(
            store.control.find_one_and_delete({"_id": "position"}, session=session)
        )
        if time := from_timestamp((old or {}).get("time")):
            await position.set_time(store, session, store.prefix, time, old.get("token"))
            await control.note_fleet_change(store, session, time)
        await control.start_builds(store, session, cause="upgrade")
        return True

    stamp = await control.read_stamp(store)
    if not stamp or stamp.get("version") != 1:
        return False
    await schema.initialise(store)
    return await transact(store, work)


async def remove_leftovers(store: Store) -> list[Document]:
    """Undoes what format 1's `init` did and is no longer needed. Returns the commands run."""
    record = await maybe_await(store.control.find_one(_INSTALLED)) or {}
    if "owns_images" not in record:
        return []
    source, old_index = store.source.name, store.prefix + "tenant"
    commands: list[Document] = [
        {"drop": store.prefix + "leases"},
        {"dropIndexes": source, "index": old_index},
    ]
    if record["owns_images"]:
        commands.append({"collMod": source, "changeStreamPreAndPostImages": {"enabled": False}})
    for command in commands:
        try:
            await maybe_await(store.database.command(command))
        except OperationFailure as error:
            if error.code != Code.INDEX_NOT_FOUND:
                raise
    indexes = {*record["indexes"], *schema.installation(store)["indexes"]} - {old_index}
    update = {"$set": {"indexes": sorted(indexes)}, "$unset": {"owns_images": ""}}
    await maybe_await(store.control.update_one(_INSTALLED, update))
    return commands
