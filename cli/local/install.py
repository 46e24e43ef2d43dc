"""Installs conda-forge's build of MongoDB into the user's cache."""

import re
import shutil
from pathlib import Path

from platformdirs import user_cache_path

from truetally.cli.local.extra import require_local_extra
from truetally.core.errors import LocalServerError

DEFAULT_VERSION = "8.0"
NEWEST = "newest"


def install_mongodb(version: str = DEFAULT_VERSION) -> Path:
    """Return the folder that holds `mongod` and `mongos`, downloading them on first use.

    `version` is a series ("7.0"), a release ("8.0.23") or "newest". Only "newest" asks
    conda-forge again once it is installed.
    """
    if not re.fullmatch(rf"{NEWEST}|[0-9]+\.[0-9]+(\.[0-9]+)?", version):
        raise LocalServerError(
            f"{version!r} is not a MongoDB version. Give a series such as 8.0, or '{NEWEST}'."
        )
    require_local_extra()
    from filelock import FileLock

    prefix = user_cache_path("truetally") / "mongodb" / version
    complete = prefix / ".complete"
    programs = prefix / "bin"
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(prefix.parent / f"{version}.lock"):
            if not (complete.exists() and (programs / "mongod").exists()):
                shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted install left
            if version == NEWEST or not complete.exists():
                _download(version, prefix)
                complete.touch()
    except OSError as error:
        raise LocalServerError(
            f"Cannot install MongoDB in {prefix}: {error}. Make that folder writable."
        ) from error
    return programs


def _download(version: str, prefix: Path) -> None:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    from rattler import VirtualPackage, install, solve

    async def solve_and_install() -> None:
        spec = "mongodb" if version == NEWEST else f"mongodb {version}.*"
        records = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
        await install(records, prefix, show_progress=False)

    # A thread of its own, because the caller may already be inside an event loop.
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(asyncio.run, solve_and_install()).result()
        except Exception as error:  # rattler's errors share no base class
            raise LocalServerError(
                f"Cannot install MongoDB {version} from conda-forge: {str(error).strip()}\n"
                "Check the network connection, or name a replica set of your own with --uri."
            ) from error
