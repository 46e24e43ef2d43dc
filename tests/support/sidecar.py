"""A real `truetally serve`, and a client for it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import jwt

from tests.support.world import eventually
from truetally.reader.sidecar import Sidecar, SidecarSettings, server

SECRET = "a secret for tests, which is long enough for any of the HMAC algorithms"
SCREENING = {"selections": [{"metric": "project-screening", "scope": "project"}]}
ROOT = Path(__file__).parents[2]


def token(subject="u1", key=SECRET, algorithm="HS256", headers=None, **claims):
    claims = {"sub": subject, "exp": int(time.time()) + 3600, **claims}
    given = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(given, key and jwt.Key.load(key, algorithm), algorithm, headers)


def bearer(*arguments, **options):
    return {"Authorization": f"Bearer {token(*arguments, **options)}"}


def route(project, rest):
    return f"/api/projects/{quote(project, safe='')}/statistics/{rest}"


def refusal(response):
    """The status and the error's name, once its shape is checked."""
    assert response.headers["content-type"] == "application/json"
    assert response.headers["cache-control"] == "no-store"
    assert response.json()["message"]
    return response.status_code, response.json()["error"]


class SidecarProcess:
    """Requests carry the token of u1, who owns every test project, unless they say otherwise."""

    def __init__(self, environment, *arguments, **settings):
        named = {f"TRUETALLY_{it.upper()}": str(value) for it, value in settings.items()}
        self._environment = {**os.environ, **environment, "TRUETALLY_JWT_SECRET": SECRET, **named}
        self._command = [sys.executable, "-m", "truetally.cli", "serve", *map(str, arguments)]
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self.address = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        self.http = httpx.Client(
            base_url=self.address, headers=bearer(), timeout=60, trust_env=False
        )
        return self

    def __exit__(self, *error):
        self.http.close()
        self.stop()
        self._folder.cleanup()

    def start(self):
        """Again on the same port, after a stop."""
        port = httpx.URL(self.address).port if self.address else 0
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*self._command, "--port", str(port)], env=self._environment, stderr=log, cwd=ROOT
            )
        with httpx.Client(trust_env=False, verify=False) as probe:
            eventually(lambda: self._answers(probe))

    def _answers(self, probe):
        assert self.process.poll() is None, self.log
        if "\n" in self.log:
            self.address = json.loads(self.log.splitlines()[0])["address"].rstrip("/")
            with suppress(httpx.TransportError):
                return probe.get(f"{self.address}/healthz").is_success
        return False

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    @property
    def log(self):
        return self._log.read_text()

    def get(self, project, rest, **options):
        return self.http.get(route(project, rest), **options)

    def post(self, project, rest, body=None, **options):
        return self.http.post(route(project, rest), json=body, **options)

    def query(self, project, body=SCREENING, **options):
        return self.post(project, "current/query", body, **options)

    @contextmanager
    def events(self, project, headers=None, path=None):
        """Yields the stream's frames as dicts. The first, an id alone, has been read."""
        with self.http.stream("GET", path or route(project, "events"), headers=headers) as response:
            assert response.status_code == 200
            assert response.headers["content-type"] == "text/event-stream"
            frames = frames_of(response)
            yield next(frames)["id"], frames


@contextmanager
def serving(uri, catalogue=None, config=None, **settings):
    """A sidecar in a thread, for a catalogue that no module holds."""
    application = Sidecar(uri, catalogue, config, SidecarSettings(jwt_secret=SECRET, **settings))
    with server.listen("127.0.0.1", 0) as listener, server.running(application, listener):
        yield SimpleNamespace(address=server.address_of(listener).rstrip("/"))


def frames_of(response):
    frame, deadline = {}, time.monotonic() + 60
    for line in response.iter_lines():
        assert time.monotonic() < deadline, "only keep-alives came"
        name, _, value = line.partition(": ")
        if name:
            frame[name] = json.loads(value) if name == "data" else value
        elif frame:
            yield frame
            frame = {}
