"""What readers import."""

from truetally.core.access import SYSTEM, Principal
from truetally.reader.bundle import Block, Bundle
from truetally.reader.reader import AsyncReader, Reader

__all__ = ["SYSTEM", "AsyncReader", "Block", "Bundle", "Principal", "Reader"]
