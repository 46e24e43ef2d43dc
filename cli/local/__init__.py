"""A MongoDB on this machine: installed from conda-forge, listening on loopback only."""

from truetally.cli.local.install import DEFAULT_VERSION, install_mongodb
from truetally.cli.local.server import running_uri, start, stop

__all__ = ["DEFAULT_VERSION", "install_mongodb", "running_uri", "start", "stop"]
