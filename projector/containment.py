"""Keeps one tenant's trouble from holding up the work for the others."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from truetally.core.errors import LeaseLost, NotInitialised, UnsupportedFormat
from truetally.mongo.failures import is_denied, is_outage

log = logging.getLogger("truetally.projector")


@contextmanager
def contained(task: str, tenant: str | None) -> Iterator[None]:
    """Logs and swallows an error, unless the next tenant would meet it too."""
    try:
        yield
    except LeaseLost, NotInitialised, UnsupportedFormat:
        raise
    except Exception as error:
        if is_outage(error) or is_denied(error):
            raise
        log.exception("failed for one tenant", extra={"task": task, "tenant": tenant})
