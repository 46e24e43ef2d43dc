"""What readers import."""

from truetally.core.access import SYSTEM, Principal
from truetally.reader.bundle import Block, Bundle
from truetally.reader.history import Gap, HistoryPage, Unreadable
from truetally.reader.notifications import Notification, Notifications, Subscription
from truetally.reader.reader import AsyncReader, Reader

__all__ = [
    "SYSTEM",
    "AsyncReader",
    "Block",
    "Bundle",
    "Gap",
    "HistoryPage",
    "Notification",
    "Notifications",
    "Principal",
    "Reader",
    "Subscription",
    "Unreadable",
]
