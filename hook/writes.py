"""The source side of each point write: what to send, and the document that results."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import bson
from pymongo import ReturnDocument
from pymongo.collection import Collection

from truetally.core.command import Command, Current, Decision
from truetally.core.errors import DocumentExists, DocumentNotFound, InvalidCommand
from truetally.core.footprint import CODEC, value_at
from truetally.hook.operation import storable
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, find_one
from truetally.mongo.statements import Statement
from truetally.store.store import Store
from truetally.store.switches import read_switches


class Written(NamedTuple):
    after: Document | None
    reason: str
    # Still to be sent, with the ledger's entry.
    statement: Statement | None = None


class Write(NamedTuple):
    """`change(session, before)` decides the change. With `is_immediate`, it also makes it."""

    kind: str
    collection: Collection[Document]
    document_id: Any
    content: Mapping[str, Any]
    change: Callable[[Session, Document | None], Awaitable[Written]]
    actor: str | None = None
    is_immediate: bool = False


class Writes:
    def __init__(self, store: Store) -> None:
        self._store = store

    def insert(self, document: Mapping[str, Any]) -> Write:
        stored = {"_id": bson.ObjectId(), **self._as_stored(document)}

        async def change(session: Session, before: Document | None) -> Written:
            if before is not None:
                raise DocumentExists(
                    f"A document with the id {stored['_id']!r} exists. Choose another id."
                )
            statement = Statement("insert", self._store.source, {}, stored)
            return Written(stored, "document-inserted", statement)

        return Write("insert", self._store.source, stored["_id"], {"document": document}, change)

    def update(self, document_id: Any, update: Any, array_filters: Any) -> Write:
        content = {"id": document_id, "update": update, "array_filters": array_filters}
        given = self._as_stored(content)
        is_pipeline = isinstance(given["update"], list)
        if not (update and (is_pipeline or all(name.startswith("$") for name in update))):
            raise InvalidCommand("An update holds operators such as $set, or is a pipeline.")

        async def change(session: Session, before: Document | None) -> Written:
            after = await maybe_await(
                self._store.source.find_one_and_update(
                    self._selector(_found(before, document_id)),
                    given["update"],
                    array_filters=given["array_filters"],
                    return_document=ReturnDocument.AFTER,
                    session=session,
                )
            )
            return Written(after, "document-updated")

        # Only the server can say what an update makes of the document.
        return Write("update", self._store.source, given["id"], content, change, is_immediate=True)

    def replace(self, document_id: Any, document: Mapping[str, Any]) -> Write:
        content = {"id": document_id, "document": document}
        given = self._as_stored(content)
        if any(name.startswith("$") for name in document):
            raise InvalidCommand("A replacement holds fields, not operators. Use `update`.")

        async def change(session: Session, before: Document | None) -> Written:
            found = _found(before, document_id)
            after = {"_id": found["_id"], **given["document"]}
            statement = Statement("replace", self._store.source, self._selector(found), after)
            return Written(after, "document-replaced", statement)

        return Write("replace", self._store.source, given["id"], content, change)

    def delete(self, document_id: Any) -> Write:
        async def change(session: Session, before: Document | None) -> Written:
            selector = self._selector(_found(before, document_id))
            statement = Statement("delete", self._store.source, selector, {})
            return Written(None, "document-deleted", statement)

        content = {"id": document_id}
        return Write("delete", self._store.source, self._as_stored(content)["id"], content, change)

    def command(self, command: Command) -> Write:
        store, tenant = self._store, self._store.catalogue.tenant
        name = None if command.tenant is None else tenant.text(command.tenant)
        collection, key = store.source, self._as_stored({"id": command.document_id})["id"]
        if command.on_settings:
            if store.settings is None or name is None:
                raise InvalidCommand("A settings command needs a tenant and a settings collection.")
            collection, key = store.settings, tenant.value(name)

        async def change(session: Session, before: Document | None) -> Written:
            is_owned = command.on_settings or name in (None, self._tenant_of(before))
            if before is not None and not is_owned:
                raise _not_found(key)
            settings = before if command.on_settings else await self._settings(command, session)
            flags: frozenset[str] = frozenset()
            if command.reads_flags:
                flags = (await read_switches(store, session)).flags(store.catalogue)
            decision = command.decide(Current(before, settings, flags))
            return self._saving(collection, key, before, decision)

        content = {"id": key, "tenant": name, "content": command.content}
        return Write(command.kind, collection, key, content, change, command.actor)

    async def _settings(self, command: Command, session: Session) -> Document | None:
        store, tenant = self._store, self._store.catalogue.tenant
        if command.settings_fields is None or command.tenant is None or store.settings is None:
            return None
        selector = {"_id": tenant.value(tenant.text(command.tenant))}
        return await find_one(store.settings, selector, command.settings_fields, session)

    def _saving(
        self,
        collection: Collection[Document],
        key: Any,
        before: Document | None,
        decision: Decision,
    ) -> Written:
        """Writes only the top-level fields that differ, and leaves the rest byte for byte."""
        after, reason = decision
        if before is None:
            if after is None:
                return Written(None, reason)
            after = {**self._as_stored(after), "_id": key}
            return Written(after, reason, Statement("insert", collection, {}, after))
        selector = self._selector(before)
        if after is None:
            return Written(None, reason, Statement("delete", collection, selector, {}))
        changed = self._as_stored(
            {name: it for name, it in after.items() if name not in before or before[name] is not it}
        )
        changed.pop("_id", None)
        removed = dict.fromkeys(before.keys() - after.keys() - {"_id"}, "")
        if any("." in name or name.startswith("$") for name in (*changed, *removed)):
            raise InvalidCommand("A command cannot change a field named with . or $. Use replace.")
        if not changed and not removed:
            return Written(before, reason)
        after = {name: it for name, it in {**before, **changed}.items() if name not in removed}
        update = {"$set": changed, "$unset": removed}
        return Written(after, reason, Statement("update", collection, selector, update))

    def _tenant_of(self, document: Document | None) -> str | None:
        tenant = self._store.catalogue.tenant
        return tenant.of(value_at(document, tenant.path))

    def _selector(self, document: Document) -> Document:
        """With the tenant in it, a cluster sharded by tenant can route the write."""
        selector = {"_id": {"$eq": document["_id"]}}
        if self._tenant_of(document) is not None:
            path = self._store.catalogue.tenant.path
            selector[path] = {"$eq": value_at(document, path)}
        return selector

    def _as_stored(self, value: Mapping[str, Any]) -> Document:
        """Applies the caller's codec, such as its UUID representation."""
        with storable():
            return bson.decode(bson.encode(value, codec_options=self._store.caller_codec), CODEC)


def _found(document: Document | None, document_id: Any) -> Document:
    if document is None:
        raise _not_found(document_id)
    return document


def _not_found(document_id: Any) -> DocumentNotFound:
    return DocumentNotFound(
        f"There is no document {document_id!r:.200}. Check the id and its type."
    )
