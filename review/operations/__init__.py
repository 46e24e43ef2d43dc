"""The review's fenced operations. Each takes an `Operations` of the review catalogue."""

from truetally.review.operations.imports import import_search
from truetally.review.operations.projects import delete_project, holding_id, restore_project
from truetally.review.operations.questions import count_answers, delete_question
from truetally.review.operations.searches import delete_search, restore_search
from truetally.review.operations.updates import update_studies

__all__ = [
    "count_answers",
    "delete_project",
    "delete_question",
    "delete_search",
    "holding_id",
    "import_search",
    "restore_project",
    "restore_search",
    "update_studies",
]
