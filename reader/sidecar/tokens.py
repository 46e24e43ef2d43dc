"""Turns an Authorization header into a caller."""

import sys
import time
from typing import Any, NamedTuple

import jwt

from truetally.core.access import Principal
from truetally.core.errors import Unauthenticated
from truetally.reader.sidecar.keys import keys_of
from truetally.reader.sidecar.settings import SidecarSettings

MAX_TOKEN_BYTES = 16 << 10
# An issuer whose clock is ahead must not lock its users out of a token that it has just made.
_CLOCK_SKEW_SECONDS = 60
_MAX_KEPT_BYTES = 8 << 20


class Bearer(NamedTuple):
    principal: Principal
    expires_at: float
    trusted_until: float


class Tokens:
    """Remembers verified tokens, since a signature costs more than a stored read."""

    def __init__(self, settings: SidecarSettings) -> None:
        self._settings = settings
        self._keys = keys_of(settings)
        self._kept: dict[bytes, Bearer] = {}
        self._kept_bytes = 0

    def known(self, header: bytes) -> Bearer | None:
        bearer = self._kept.get(header)
        return bearer if bearer and time.time() < bearer.trusted_until else None

    async def verify(self, header: bytes) -> Bearer:
        claims = await self._claims(header)
        claim = self._settings.jwt_subject_claim
        subject, expires_at = claims.get(claim), claims["exp"]
        if not isinstance(subject, str) or not subject:
            raise Unauthenticated(f"The token names nobody. Get one whose `{claim}` is text.")
        if type(expires_at) not in (int, float) or expires_at > sys.maxsize:
            raise Unauthenticated("The token's `exp` is not a time in seconds. Get another.")
        # The leeway is for `nbf` alone.
        if expires_at <= time.time():
            raise Unauthenticated("The token has expired. Get another from your application.")
        # Checked again now and then, in case its key has been withdrawn.
        recheck_at = time.time() + self._settings.jwks_refresh_seconds
        bearer = Bearer(Principal(subject, claims), expires_at, min(expires_at, recheck_at))
        self._kept_bytes += len(header)
        if self._kept_bytes > _MAX_KEPT_BYTES:
            self._kept, self._kept_bytes = {}, len(header)
        self._kept[header] = bearer
        return bearer

    async def _claims(self, header: bytes) -> dict[str, Any]:
        scheme, _, token = header.partition(b" ")
        if scheme.lower() != b"bearer" or not (token := token.strip()):
            raise Unauthenticated("No token was sent. Send one as `Authorization: Bearer TOKEN`.")
        if len(token) > MAX_TOKEN_BYTES:
            raise Unauthenticated(f"The token is over {MAX_TOKEN_BYTES} bytes. Get a smaller one.")
        try:
            stated = jwt.get_unverified_header(token)
            key = await self._keys.find(stated.get("kid"))
            if stated.get("alg") not in key:
                raise jwt.InvalidAlgorithmError
            return jwt.decode(
                token,
                key[stated["alg"]],
                issuer=self._settings.jwt_issuer,
                audience=self._settings.jwt_audience,
                leeway=_CLOCK_SKEW_SECONDS,
                options={"require": ["exp"], "verify_iat": False, "verify_sub": False},
            )
        except jwt.PyJWTError as error:
            cause = _CAUSES.get(type(error), "is not a valid JWT")
            if isinstance(error, jwt.MissingRequiredClaimError):
                cause = f"has no `{error.claim}`"
        except RecursionError, OverflowError, TypeError, ValueError:
            cause = "is not a valid JWT"
        raise Unauthenticated(f"The token {cause}. Get another from your application.")


# The library's own messages can quote the token.
_CAUSES: dict[type, str] = {
    jwt.ExpiredSignatureError: "has expired",
    jwt.ImmatureSignatureError: "is not valid yet",
    jwt.InvalidSignatureError: "was signed with another key",
    jwt.InvalidAlgorithmError: "was signed with another algorithm",
    jwt.InvalidAudienceError: "is meant for another audience",
    jwt.InvalidIssuerError: "comes from another issuer",
}
