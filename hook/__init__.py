"""What writers import."""

from truetally.hook.hook import AsyncHook, Hook
from truetally.hook.operation import Operation, Receipt
from truetally.hook.writes import GuardedCommand

__all__ = ["AsyncHook", "GuardedCommand", "Hook", "Operation", "Receipt"]
