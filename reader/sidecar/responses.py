"""The headers of every answer, and every error in one shape."""

import logging
from http import HTTPStatus
from urllib.parse import quote

from fastapi.exceptions import RequestValidationError
from pymongo.errors import PyMongoError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from truetally.core.errors import InvalidSelection, TruetallyError
from truetally.core.keys import to_json
from truetally.mongo.failures import explain

log = logging.getLogger("truetally.sidecar")

COMMON_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
FILE_TYPES = {"csv": "text/csv", "json": "application/json"}

_ROUTING = {
    404: "There is no such route. See /openapi.json, and percent-encode any / in a project's id.",
    405: "This route does not take that method. Use one that the Allow header names.",
}
# The driver's own words name hosts, users and other tenants' values, so they go only to the log.
_DATABASE_FAULT = (
    "The database could not answer. Try again. Its operator finds the cause in the sidecar's log, "
    "or with `truetally doctor`."
)
_DATABASE_ERRORS = ("ServerUnreachable", "MissingPrivilege", "TruetallyError")
_STATUS_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def json_response(document: object, status: int = 200, **headers: str) -> Response:
    body = document if isinstance(document, bytes) else to_json(document)
    return Response(body, status, headers, "application/json")


def file_response(content: bytes, stem: str, format: str) -> Response:
    name = quote(f"{stem}.{format}", safe="")
    headers = {"content-disposition": f"attachment; filename*=UTF-8''{name}"}
    return Response(content, headers=headers, media_type=FILE_TYPES[format])


def error_response(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        name = HTTPStatus(error.status_code).phrase.replace(" ", "")
        document = {"error": name, "message": _ROUTING.get(error.status_code, error.detail)}
        return json_response(document, error.status_code, **(error.headers or {}))
    typed = as_typed(error)
    status = typed.http_status
    return json_response(typed.to_dict(), status, **_STATUS_HEADERS.get(status, {}))


async def handle_error(request: Request, error: Exception) -> Response:
    return error_response(error)


def without_hosts(stored: dict[str, str] | None) -> dict[str, str] | None:
    """An error that another process met, as the caller may be told it."""
    if stored and stored["error"] in _DATABASE_ERRORS:
        return {**stored, "message": _DATABASE_FAULT}
    return stored


def as_typed(error: Exception) -> TruetallyError:
    """As the caller may be told it. Logs what is the operator's to mend."""
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        return InvalidSelection(f"{place:.120}: {problem['msg']:.200}. Correct the request.")
    typed = explain(error) if isinstance(error, PyMongoError) else error
    if not isinstance(typed, TruetallyError):
        log.error("a request failed", exc_info=error)
        return TruetallyError("The sidecar met a fault of its own. Its log has the details.")
    is_the_drivers = isinstance(error, PyMongoError) or isinstance(error.__cause__, PyMongoError)
    if typed.http_status == HTTPStatus.INTERNAL_SERVER_ERROR:
        log.error("a request failed", extra={"error": typed.to_dict()})
    elif is_the_drivers and typed.http_status == HTTPStatus.SERVICE_UNAVAILABLE:
        log.warning("the database cannot be read", extra={"error": typed.to_dict()})
    else:
        return typed
    return type(typed)(_DATABASE_FAULT) if is_the_drivers else typed
