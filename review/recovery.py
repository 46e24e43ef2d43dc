"""The review's own kinds of operation, named so that readers never load their code."""

from truetally.core import Catalogue

SEARCH_IMPORT = "search-import"
FILE_UPDATE = "file-update"
SEARCH_DELETE = "search-delete"
SEARCH_RESTORE = "search-restore"
SEARCH_SWEEP = "search-sweep"
QUESTION_DELETE = "question-delete"
RESERVATION_EXPIRY = "reservation-expiry"

OPERATIONS = {
    SEARCH_IMPORT: "truetally.review.operations.imports:SearchImport",
    FILE_UPDATE: "truetally.review.operations.updates:FileUpdate",
    SEARCH_DELETE: "truetally.review.operations.searches:SearchDeletion",
    SEARCH_RESTORE: "truetally.review.operations.searches:SearchRestoration",
    SEARCH_SWEEP: "truetally.review.operations.searches:SearchSweep",
    RESERVATION_EXPIRY: "truetally.review.operations.reservations:ReservationExpiry",
    QUESTION_DELETE: "truetally.review.operations.questions:QuestionDeletion",
}


def has_review_operations(catalogue: Catalogue) -> bool:
    """Whether it is the review catalogue, or one of the application's that extends it."""
    return OPERATIONS.items() <= catalogue.operations.items()
