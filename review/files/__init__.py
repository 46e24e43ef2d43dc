"""Streaming readers for the files that review teams bring. Nothing here touches a database.

A reader raises `UnreadableFile` when it reaches a fault, which may be after it has yielded
records: whoever stores them must be able to take them back.
"""

from truetally.review.files.forms import read_bulk_updates, read_documents, read_studies
from truetally.review.files.records import BulkUpdate, StudyRecord, Vote

__all__ = [
    "BulkUpdate",
    "StudyRecord",
    "Vote",
    "read_bulk_updates",
    "read_documents",
    "read_studies",
]
