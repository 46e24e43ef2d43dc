"""What writers import."""

from truetally.hook.hook import AsyncHook, Hook
from truetally.hook.operation import Operation, Receipt

__all__ = ["AsyncHook", "Hook", "Operation", "Receipt"]
