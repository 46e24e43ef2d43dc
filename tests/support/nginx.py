"""A real nginx on loopback, in front of a test's own sidecar."""

import shutil
import subprocess
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest

from tests.support.world import eventually
from truetally.cli.local.process import free_port

_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@contextmanager
def nginx(folder, location):
    """Serves one `location` block, with compression on as distributions ship it."""
    program = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
    if program is None:
        pytest.skip("nginx is not installed")
    port = free_port()
    paths = "".join(f"{it}_temp_path {folder / it};" for it in _TEMPORARY)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder / 'pid'}; events {{}}"
        f"http {{ access_log off; gzip on; gzip_types *; {paths}"
        f"server {{ listen 127.0.0.1:{port}; {location} }} }}"
    )
    address = f"http://127.0.0.1:{port}"
    with subprocess.Popen([program, "-e", "stderr", "-c", folder / "nginx.conf"]) as process:

        def answers():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return httpx.get(address, trust_env=False)

        try:
            eventually(answers)
            yield SimpleNamespace(address=address)
        finally:
            process.terminate()
