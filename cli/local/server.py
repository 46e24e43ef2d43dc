"""The user's persistent local MongoDB: a replica set of one member.

Every command asks `running_uri`, so this module defers its heavy imports.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_data_path

from truetally.cli.local.extra import require_local_extra
from truetally.cli.local.install import install_mongodb
from truetally.core.errors import LocalServerError

_NAME = "truetally"
# By default a server waits 15 seconds for other members before it shuts down.
_ARGUMENTS = ("--replSet", _NAME, "--setParameter", "shutdownTimeoutMillisForSignaledShutdown=100")


def start() -> str:
    """Start the server unless it is running, and return its URI. It outlives this program."""
    require_local_extra()
    from truetally.cli.local.process import ServerProcess, free_port, port_is_free
    from truetally.cli.local.replica_set import form_replica_set

    with _exclusively():
        port = _saved_port() or free_port()
        server = ServerProcess(_folder(), port, _ARGUMENTS)
        if not server.running:
            server.program = install_mongodb() / "mongod"
            server.port = port if port_is_free(port) else free_port()
            (_folder() / "port").write_text(str(server.port))
            server.start(detached=True)
        form_replica_set(_NAME, [server])
        return _uri(server.address)


def stop() -> bool:
    """Stop the server and keep its data. Return whether it was running."""
    port = _saved_port()
    if port is None:
        return False
    require_local_extra()
    from truetally.cli.local.process import ServerProcess

    with _exclusively():
        server = ServerProcess(_folder(), port)
        was_running = server.running
        server.stop()
        return was_running


def running_uri() -> str | None:
    port = _saved_port()
    if port is None:
        return None
    try:
        from truetally.cli.local.process import ServerProcess
    except ModuleNotFoundError:  # started from another environment, which has the extra
        require_local_extra()
        raise
    server = ServerProcess(_folder(), port)
    return _uri(server.address) if server.running else None


def _uri(address: str) -> str:
    return f"mongodb://{address}/{_NAME}?replicaSet={_NAME}"


def _folder() -> Path:
    home = os.environ.get("TRUETALLY_HOME")
    return (Path(home).expanduser() if home else user_data_path("truetally")) / "mongodb"


def _saved_port() -> int | None:
    try:
        return int((_folder() / "port").read_text())
    except OSError, ValueError:
        return None


@contextmanager
def _exclusively() -> Iterator[None]:
    from filelock import FileLock

    try:
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(_folder() / "control.lock"):
            yield
    except OSError as error:
        raise LocalServerError(
            f"Cannot run the local MongoDB in {_folder()}: {error}. "
            "Set TRUETALLY_HOME to a folder that you can write to."
        ) from error
