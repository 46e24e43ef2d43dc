"""Readers for the files that review teams bring. Nothing here touches a database.

A reader raises `UnreadableFile` when it reaches a fault, which may be after its last record.
"""

from truetally.review.files.forms import read_bulk_updates, read_documents, read_studies
from truetally.review.files.records import BulkUpdate, Choices, Report, StudyRecord, Vote

__all__ = [
    "BulkUpdate",
    "Choices",
    "Report",
    "StudyRecord",
    "Vote",
    "read_bulk_updates",
    "read_documents",
    "read_studies",
]
