"""Tells a failure of a catalogue's own stages from one of the server."""

from collections.abc import Iterator
from contextlib import contextmanager

from pymongo.errors import OperationFailure

from truetally.core.catalogue import Catalogue
from truetally.core.errors import InvalidCatalogue

_BAD_VALUE = {
    *("BadValue", "ConversionFailure", "FailedToParse"),
    *("InvalidPipelineOperator", "Overflow", "TypeMismatch"),
}


class StagesFailed(InvalidCatalogue):
    """The server cannot run the stages on some document, as when `$map` meets no array."""

    def to_dict(self) -> dict[str, object]:
        return {"error": InvalidCatalogue.__name__, "message": str(self)}


def complaint_about_stages(error: OperationFailure) -> str | None:
    """None for a failure of any other kind."""
    code_name = str((error.details or {}).get("codeName"))
    # Most expressions fail with a code of their own, which has no name but its number.
    if not (code_name in _BAD_VALUE or code_name.startswith("Location")):
        return None
    return str((error.details or {}).get("errmsg", error)).rpartition(":: caused by :: ")[2][:300]


@contextmanager
def blaming_stages(catalogue: Catalogue) -> Iterator[None]:
    try:
        yield
    except OperationFailure as error:
        if not (catalogue.stages and (complaint := complaint_about_stages(error))):
            raise
        raise StagesFailed(
            f"The stages of {catalogue.name} fail on a document of {catalogue.collection} "
            f"({complaint}). Correct the document, or have the stages pass such a value on."
        ) from error
