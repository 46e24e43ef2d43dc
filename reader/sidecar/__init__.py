"""The HTTP sidecar and its dashboard. It needs the `sidecar` extra."""

from truetally.reader.sidecar.app import Sidecar
from truetally.reader.sidecar.settings import SidecarSettings

__all__ = ["Sidecar", "SidecarSettings"]
