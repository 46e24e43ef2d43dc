"""Notifications, derived from the reader's own cursor and the stored revisions."""

from truetally.reader.notifications.hub import Hub
from truetally.reader.notifications.subscription import Notification, Notifications, Subscription

__all__ = ["Hub", "Notification", "Notifications", "Subscription"]
