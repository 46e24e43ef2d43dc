"""Options of a caller's client that Truetally cannot work under."""

from typing import Any

from truetally.core.errors import InvalidConfiguration

NEEDS_WHOLE_API = (
    "This client declares the Stable API with strict=True, which forbids the change stream "
    "options that exact counts need. Give Truetally a client of its own, without `strict`."
)


def refuse_strict_api(client: Any) -> None:
    """Hooked writes and live answers work under it. Whatever opens the stream does not."""
    declared = client.options.pool_options.server_api
    if declared and declared.strict:
        raise InvalidConfiguration(NEEDS_WHOLE_API)


def refuse_auto_encryption(client: Any) -> None:
    """It would also decrypt what is counted, and counts are stored in the clear."""
    if client.options.auto_encryption_opts:
        raise InvalidConfiguration(
            "This client encrypts fields automatically, which rules out the pipelines and the "
            "change stream that Truetally uses. Give it a client without auto_encryption_opts, "
            "and count only fields that are not encrypted."
        )
