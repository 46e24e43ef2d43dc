"""Point writes for applications: `Hook` on a blocking client, `AsyncHook` on an async one."""

from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from truetally.core.catalogue import Catalogue
from truetally.core.command import Command
from truetally.hook.operation import Operation, Receipt, revision_of
from truetally.hook.recorder import Recorder
from truetally.hook.writes import Write, Writes
from truetally.mongo.connection import AnyDatabase
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Session
from truetally.store.config import Config
from truetally.store.store import Store

Fields = Mapping[str, Any]
OperationLike = Operation | str | None


class _Hook[R]:
    """Each write joins `session`'s transaction if it is in one, and otherwise has its own."""

    _blocking: bool

    def __init__(
        self, database: AnyDatabase, catalogue: Catalogue, config: Config | None = None
    ) -> None:
        catalogue.require_writable()
        self.store = Store(database, catalogue, config, blocking=self._blocking)
        self._writes = Writes(self.store)
        self._recorder = Recorder(self.store)

    def insert(
        self, document: Fields, *, operation: OperationLike = None, session: Session = None
    ) -> R:
        return self._run(self._writes.insert(document), operation, session)

    def update(
        self,
        document_id: Any,
        update: Fields | Sequence[Fields],
        *,
        array_filters: Sequence[Fields] | None = None,
        operation: OperationLike = None,
        session: Session = None,
    ) -> R:
        """`update` is a document of operators, or a pipeline."""
        write = self._writes.update(document_id, update, array_filters)
        return self._run(write, operation, session)

    def replace(
        self,
        document_id: Any,
        document: Fields,
        *,
        operation: OperationLike = None,
        session: Session = None,
    ) -> R:
        return self._run(self._writes.replace(document_id, document), operation, session)

    def delete(
        self, document_id: Any, *, operation: OperationLike = None, session: Session = None
    ) -> R:
        return self._run(self._writes.delete(document_id), operation, session)

    def apply(
        self, command: Command, *, operation: OperationLike = None, session: Session = None
    ) -> R:
        return self._run(self._writes.command(command), operation, session)

    def revision_of(self, document: Fields) -> str:
        """The revision of a whole document, as read from the database, for compare-and-set."""
        return revision_of(document, self.store.caller_codec)

    def _run(self, write: Write, operation: OperationLike, session: Session) -> R:
        recording = self._recorder.record(write, operation, session)
        result: Any = run_sync(recording) if self._blocking else recording
        return result  # type: ignore[no-any-return]


class Hook(_Hook[Receipt]):
    _blocking = True


class AsyncHook(_Hook[Coroutine[Any, Any, Receipt]]):
    _blocking = False
