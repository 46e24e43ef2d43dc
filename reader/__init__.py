"""What readers import."""

from truetally.core.access import SYSTEM, Principal
from truetally.reader.bundle import Block, Bundle
from truetally.reader.history import Gap, HistoryPage, Unreadable
from truetally.reader.notifications import Notification, Notifications, Subscription
from truetally.reader.reader import AsyncReader, Reader
from truetally.reader.rollups import Answer, DocumentCount, Rollup

__all__ = [
    "SYSTEM",
    "Answer",
    "AsyncReader",
    "Block",
    "Bundle",
    "DocumentCount",
    "Gap",
    "HistoryPage",
    "Notification",
    "Notifications",
    "Principal",
    "Reader",
    "Rollup",
    "Subscription",
    "Unreadable",
]
