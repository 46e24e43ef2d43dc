"""The review's fenced operations. Each takes an `Operations` of the review catalogue."""

from truetally.review.operations.imports import import_search
from truetally.review.operations.projects import delete_project, restore_project
from truetally.review.operations.questions import delete_question
from truetally.review.operations.searches import delete_search, holding_id, restore_search
from truetally.review.operations.updates import update_studies

__all__ = [
    "delete_project",
    "delete_question",
    "delete_search",
    "holding_id",
    "import_search",
    "restore_project",
    "restore_search",
    "update_studies",
]
