"""One `mongod` or `mongos` process on loopback."""

import random
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from truetally.core.errors import LocalServerError

HOST = "127.0.0.1"
PATIENCE_SECONDS = 120
# Below the range that systems hand to outgoing connections, so a restart finds its port free.
_PORTS = range(20_000, 32_000)


def port_is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as mongod does
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True


def free_port() -> int:
    for port in random.SystemRandom().sample(_PORTS, 200):
        if port_is_free(port):
            return port
    raise LocalServerError(f"Cannot listen on {HOST}. Allow this program to open local ports.")


def wait_until(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _has_ended(process: psutil.Process) -> bool:
    # The port and the data stay locked until the last thread is gone.
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True


class ServerProcess:
    """A server that keeps its data, log and process id in `folder`.

    The folder is the identity: another object, even in another program, controls the same server.
    """

    def __init__(
        self, folder: Path, port: int, arguments: Sequence[str] = (), *, program: Path | None = None
    ) -> None:
        """`program` is the path of `mongod` or `mongos`; only starting needs it."""
        self.folder = folder.resolve()
        self.port = port
        self.arguments = list(arguments)
        self.program = program
        self.log_path = self.folder / "server.log"
        self._pid_path = self.folder / "server.pid"
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def running(self) -> bool:
        return self._find() is not None

    def start(self, *, detached: bool = False) -> None:
        """Return once the server listens. A detached one outlives this program and its terminal."""
        if self.running:
            return
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        if self.log_path.exists():
            self.log_path.replace(self.folder / "previous.log")
        with self.log_path.open("ab") as log:
            child = self._child = subprocess.Popen(
                self._command(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                start_new_session=detached,
            )
        self._pid_path.write_text(str(child.pid))
        wait_until(lambda: child.poll() is not None or self._listening())
        if child.poll() is not None or not self._listening():
            child.kill()
            raise LocalServerError(
                f"MongoDB did not start (exit status {child.wait()}). "
                f"Its log is {self.log_path}, which says:\n{self._complaint()}"
            )

    def stop(self) -> None:
        """Shut down cleanly, or by force when that takes too long."""
        self.resume()
        self._end(psutil.Process.terminate)
        self.kill()

    def kill(self) -> None:
        self._end(psutil.Process.kill)
        if self._child is not None:
            self._child.kill()
            self._child.wait()
            self._child = None
        self._pid_path.unlink(missing_ok=True)

    def pause(self) -> None:
        self._signal(psutil.Process.suspend)

    def resume(self) -> None:
        self._signal(psutil.Process.resume)

    def restart(self, *extra_arguments: str) -> None:
        """Start again on the same port and data. Extra arguments stay for later starts."""
        self.stop()
        self.arguments.extend(extra_arguments)
        self.start()

    def _command(self) -> list[str]:
        assert self.program is not None
        command = [str(self.program), "--bind_ip", HOST, "--port", str(self.port), "--nounixsocket"]
        command += ["--pidfilepath", str(self._pid_path)]
        if self.program.stem == "mongod":
            command += ["--dbpath", str(self.folder / "data")]
        return command + self.arguments

    def _find(self) -> psutil.Process | None:
        # Process ids are reused, so the command line must name this folder too.
        with suppress(OSError, ValueError, psutil.Error):
            pid = self._child.pid if self._child else int(self._pid_path.read_text())
            process = psutil.Process(pid)
            if str(self._pid_path) in process.cmdline():
                return process
        return None

    def _end(self, send: Callable[[psutil.Process], None]) -> None:
        if process := self._find():
            self._signal(send)
            wait_until(lambda: _has_ended(process))

    def _signal(self, send: Callable[[psutil.Process], None]) -> None:
        if process := self._find():
            with suppress(psutil.NoSuchProcess):
                send(process)

    def _listening(self) -> bool:
        # The log, and not a connection: whatever answers on the port may be another program.
        return b"Waiting for connections" in self.log_path.read_bytes()

    def _complaint(self) -> str:
        lines = self.log_path.read_text(errors="replace").splitlines()
        serious = [line for line in lines if '"s":"E"' in line or '"s":"F"' in line]
        return "\n".join(line[:500] for line in (serious or lines)[-3:])
