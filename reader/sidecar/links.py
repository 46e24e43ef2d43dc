"""Signed dashboard addresses, for whoever holds the sidecar's shared secret."""

import time
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlencode

import jwt

from truetally.core.access import SYSTEM, Caller, Principal
from truetally.core.errors import InvalidConfiguration
from truetally.reader.sidecar.keys import keys_of, secret_key
from truetally.reader.sidecar.settings import SidecarSettings

# A token whose claim names a project reads all of it, member or not. It changes nothing.
PROJECT_CLAIM = "truetally_project"


class Link(NamedTuple):
    address: str
    token: str
    expires_at: int


def viewer_of(principal: Principal, project: str) -> Caller:
    """The caller for routes that only read."""
    return SYSTEM if principal.claims.get(PROJECT_CLAIM) == project else principal


class Signer:
    """Makes tokens that a sidecar with these settings accepts."""

    def __init__(self, settings: SidecarSettings, address: str) -> None:
        if settings.jwt_secret is None:
            raise InvalidConfiguration(
                "A link is signed with the sidecar's shared secret. Set TRUETALLY_JWT_SECRET as "
                "it is set for `truetally serve`. With a public key or a JWKS, only your token "
                "issuer can sign."
            )
        keys_of(settings)
        self._key = secret_key(settings.jwt_secret.get_secret_value())
        self._settings = settings
        self._address = f"{address.rstrip('/')}/"

    def sign(self, page: Mapping[str, str], principal: Principal, seconds: float) -> Link:
        """`page` names the `project` or the `rollup` that the address opens."""
        settings, expires_at = self._settings, int(time.time() + seconds)
        required = {
            "iss": settings.jwt_issuer,
            "aud": settings.jwt_audience,
            "exp": expires_at,
        }
        # A rollup may bind the subject's claim, and then its value stands.
        claims = {settings.jwt_subject_claim: principal.subject, **principal.claims}
        claims.update((name, it) for name, it in required.items() if it)
        token = jwt.encode(claims, self._key)
        return Link(f"{self._address}#{urlencode({**page, 'token': token})}", token, expires_at)
