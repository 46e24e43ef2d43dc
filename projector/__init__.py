"""The daemon that keeps the rows, and an operator's actions."""

from truetally.projector.admin import Admin
from truetally.projector.daemon import Projector

__all__ = ["Admin", "Projector"]
