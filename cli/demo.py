"""The demo's own project, and the simulated work on it."""

import hashlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, repeat
from pathlib import Path
from random import Random

import click

from truetally.core import Command, Unclassified
from truetally.core.errors import DocumentExists, DocumentNotFound, InvalidCommand
from truetally.hook import Hook
from truetally.hook.operations import Operations
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.review import commands, sample
from truetally.review.files import read_studies
from truetally.review.operations import import_search
from truetally.review.project import Project
from truetally.review.study import SESSION_FIELDS, VOTE_FIELDS
from truetally.store import jobs

# Only a project whose document has this field is ever written to.
MARK = "truetally_demo"
STUDIES = 500

_PAUSE_SECONDS = 0.3
_CHECKPOINT_SECONDS = 15.0
_BATCH = 100


class DemoProject:
    """The same file, or none, leads to the same project, so a second run carries on."""

    def __init__(self, hook: Hook, file: Path | None) -> None:
        self._hook = hook
        self._file = file
        self._store = store = hook.store
        self._parts = store.database, store.catalogue, store.config
        assert store.settings is not None
        self._projects = store.settings
        self._rng = Random()
        self.id = next(filter(self._is_usable, _names(file)))

    def _is_usable(self, name: str) -> bool:
        project = self._projects.find_one({"_id": name})
        if project is None:
            return self._store.source.find_one({"project_id": name}) is None
        return project.get(MARK) is True and project.get("deleted_at") is None

    def prepare(self) -> None:
        if self._projects.find_one({"_id": self.id}) is None:
            if self._file:
                # A faulty file is refused before it has a project.
                deque(read_studies(self._file), maxlen=0)
            self._hook.apply(commands.create_project(self.id, **self._settings()))
        if self._store.source.find_one({"project_id": self.id}) is None:
            self._fill()

    def _settings(self) -> Document:
        settings = {**sample.settings(), MARK: True, "name": "Generated review"}
        if self._file:
            settings.update(name=click.format_filename(self._file.name), searches=[])
        return settings

    def _fill(self) -> None:
        if self._file is None:
            self._store.source.insert_many(sample.studies(self.id, STUDIES, Random(0)))
        else:
            import_search(Operations(*self._parts), self.id, self._file, create=True)

    def simulate(self, seconds: float, also: Callable[[], None] | None = None) -> int:
        """Works until the time is up or it is interrupted, and returns the number of writes.

        `also` makes one more write at each step.
        """
        writes, started = 0, time.monotonic()
        next_checkpoint = started + _CHECKPOINT_SECONDS
        work = self._work()
        try:
            while (now := time.monotonic()) < started + seconds:
                if command := next(work):
                    writes += self._apply(command)
                if also:
                    also()
                    writes += 1
                if now > next_checkpoint:
                    next_checkpoint = now + _CHECKPOINT_SECONDS
                    run_sync(jobs.submit(self._store, "checkpoint", self.id))
                time.sleep(self._rng.uniform(0, 2 * _PAUSE_SECONDS))
        except KeyboardInterrupt:
            pass
        return writes

    def _apply(self, command: Command) -> bool:
        try:
            self._hook.apply(command)
        except InvalidCommand, DocumentExists, DocumentNotFound:
            # Someone else changed the study or the project first, as people do in a demo.
            return False
        return True

    def _work(self) -> Iterator[Command | None]:
        """Endless. None is a moment with nothing to do."""
        fields = dict.fromkeys(("project_id", *VOTE_FIELDS, *SESSION_FIELDS), 1)
        own = {"project_id": self.id}
        pipeline: list[Document] = [
            {"$match": own},
            {"$project": fields},
            {"$sample": {"size": _BATCH}},
        ]
        while document := self._projects.find_one({"_id": self.id, MARK: True}):
            project = Project(document)
            studies = self._store.source.aggregate(pipeline).to_list()
            steps = [it for study in studies if (it := self._step(project, study))]
            yield from steps
            yield None
            if self._file is None and len(steps) < _BATCH // 4:
                first = self._store.source.count_documents(own)
                for number in range(first, first + _BATCH // 4):
                    yield commands.create_study(self.id, sample.new_study(self.id, number))
        yield from repeat(None)

    def _step(self, project: Project, study: Document) -> Command | None:
        try:
            return sample.next_command(project, study, self._rng)
        except Unclassified:
            return None


def _names(file: Path | None) -> Iterator[str]:
    name = "truetally-demo"
    if file:
        with file.open("rb") as content:
            name += f"-{hashlib.file_digest(content, 'sha256').hexdigest()[:8]}"
    yield name
    yield from (f"{name}-{number}" for number in count(2))
