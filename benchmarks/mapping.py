"""The same studies in the review's own shape and in a platform's, through its mapping."""

from collections.abc import Iterator
from functools import partial

from benchmarks import data
from benchmarks.harness import Bench, Result, alternate, require_equal
from examples.syrf import SYRF
from tests.support import syrf
from truetally.projector import Admin
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE


def rebuild(bench: Bench) -> Iterator[Result]:
    size, owner = bench.size(100_000), data.project("p")
    project, name = syrf.with_guids(owner), syrf.guid("p")
    with bench.database("native") as native, bench.database("mapped") as mapped:
        native.projects.insert_one(project)
        mapped.pmProject.insert_one(syrf.stored_project(project))
        data.insert(native, "studies", map(syrf.with_guids, data.studies([owner], size)))
        data.insert(mapped, "pmStudy", map(syrf.stored_study, native.studies.find()))
        rebuilds, digests = {}, []
        for database, catalogue in ((native, CATALOGUE), (mapped, SYRF)):
            admin = Admin(database, catalogue)
            admin.init()
            admin.enable(name)
            rebuilds[database.name] = partial(admin.rebuild, name)
            with Reader(database, catalogue) as reader:
                digests.append(reader.query(name, caller=SYSTEM).content_digest)
        require_equal(*digests, "the mapped overview")
        times = alternate(rebuilds, rounds=3)
    work = f"Rebuild through a mapping, {size:,} studies"
    yield Result(work, times["mapped"], "ms", "our own shape", times["native"], "cost", 1.5)
