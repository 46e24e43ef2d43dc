"""The keys that sign tokens. The key decides which algorithms a token's header may name."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from typing import Any, Protocol
from urllib.parse import urlsplit

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from truetally.core.errors import InvalidConfiguration, ServerUnreachable, Unauthenticated
from truetally.reader.sidecar.settings import SidecarSettings

log = logging.getLogger("truetally.sidecar")

MIN_SECRET_BYTES = 32
MIN_RSA_BITS = 2048
_RSA = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
_BY_CURVE = {"secp256r1": ("ES256",), "secp384r1": ("ES384",), "secp521r1": ("ES512",)}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_FETCH_SECONDS = 5
# How long keys outlive the refresh that should have confirmed them.
_GRACE_SECONDS = 3600


# One key, under each algorithm that it may sign with.
type Key = Mapping[str, jwt.Key]


class Keys(Protocol):
    async def find(self, key_id: str | None) -> Key: ...


def keys_of(settings: SidecarSettings) -> Keys:
    secret, pem, url = settings.jwt_secret, settings.jwt_public_key, settings.jwks_url
    if sum(map(bool, (secret, pem, url))) != 1:
        raise InvalidConfiguration(
            "The sidecar needs one key to check tokens with. Set exactly one of "
            "TRUETALLY_JWT_SECRET, TRUETALLY_JWT_PUBLIC_KEY and TRUETALLY_JWKS_URL."
        )
    if secret:
        return _OneKey({"HS256": secret_key(secret.get_secret_value())})
    if not (settings.jwt_issuer and settings.jwt_audience):
        raise InvalidConfiguration(
            "A public key also verifies tokens that were meant for other services. "
            "Set TRUETALLY_JWT_ISSUER and TRUETALLY_JWT_AUDIENCE."
        )
    return _OneKey(_pem_key(pem)) if pem else _PublishedKeys(settings)


def secret_key(secret: str) -> jwt.Key:
    try:
        key = jwt.Key.load(secret, "HS256")
    except jwt.InvalidKeyError, UnicodeError:
        raise InvalidConfiguration(
            "TRUETALLY_JWT_SECRET is not a shared secret. "
            "Give a public key as TRUETALLY_JWT_PUBLIC_KEY."
        ) from None
    if len(secret.encode()) < MIN_SECRET_BYTES:
        raise InvalidConfiguration(
            f"TRUETALLY_JWT_SECRET is shorter than {MIN_SECRET_BYTES} bytes, so it could be "
            "guessed. Make one with: openssl rand -hex 32"
        )
    return key


def _pem_key(pem: str) -> Key:
    try:
        material = load_pem_public_key(pem.encode())
    except ValueError, UnsupportedAlgorithm:
        material = None
    if not (key := _public_key(material)):
        raise InvalidConfiguration(
            "TRUETALLY_JWT_PUBLIC_KEY cannot be used. Give the PEM text (BEGIN PUBLIC KEY) of an "
            f"RSA key of {MIN_RSA_BITS} bits or more, or of a P-256, P-384, P-521 or Ed25519 key."
        )
    return key


def _public_key(material: Any) -> Key:
    return {name: jwt.Key.load(material, name) for name in _algorithms(material)}


def _algorithms(material: object) -> tuple[str, ...]:
    """None for a key that is weak or not public."""
    if isinstance(material, rsa.RSAPublicKey):
        return _RSA if material.key_size >= MIN_RSA_BITS else ()
    if isinstance(material, ec.EllipticCurvePublicKey):
        return _BY_CURVE.get(material.curve.name, ())
    return ("EdDSA",) if isinstance(material, ed25519.Ed25519PublicKey) else ()


class _OneKey:
    def __init__(self, key: Key) -> None:
        self._key = key

    async def find(self, key_id: str | None) -> Key:
        return self._key


class _PublishedKeys:
    """A JWKS. One fetch runs at a time, in a thread, and no token can make them more frequent."""

    def __init__(self, settings: SidecarSettings) -> None:
        url = settings.jwks_url or ""
        if not _is_protected(url):
            raise InvalidConfiguration(
                "TRUETALLY_JWKS_URL must be an https:// address, or http:// on this machine: "
                "whoever can alter the keys can sign in as anyone."
            )
        self._settings = settings
        self._client = jwt.PyJWKClient(url, cache_jwk_set=False, timeout=_FETCH_SECONDS)
        self._keys: dict[str | None, Key] = {}
        self._fetched_at = self._tried_at = -math.inf
        self._fetch: asyncio.Task[None] | None = None

    async def find(self, key_id: str | None) -> Key:
        age = time.monotonic() - self._fetched_at
        if age > self._settings.jwks_refresh_seconds + _GRACE_SECONDS:
            self._keys = {}
        if key_id not in self._keys or age > self._settings.jwks_refresh_seconds:
            self._start_fetch()
        if key_id not in self._keys and self._fetch:
            await asyncio.wait([self._fetch], timeout=2 * _FETCH_SECONDS)
        if not self._keys:
            raise ServerUnreachable(
                "The keys that sign tokens cannot be fetched. Try again, or see the sidecar's log."
            )
        if key_id not in self._keys:
            raise Unauthenticated("The token's key is not one that its issuer lists. Get another.")
        return self._keys[key_id]

    def _start_fetch(self) -> None:
        is_due = time.monotonic() - self._tried_at > self._settings.jwks_retry_seconds
        if is_due and self._fetch is None:
            self._fetch = asyncio.create_task(self._refresh())

    async def _refresh(self) -> None:
        try:
            self._keys = await asyncio.to_thread(self._download)
            self._fetched_at = time.monotonic()
        except Exception as error:  # whatever another server sends, the known keys stay
            log.warning("cannot fetch the JWKS", extra={"error": repr(error)})
        finally:
            self._fetch, self._tried_at = None, time.monotonic()

    def _download(self) -> dict[str | None, Key]:
        keys: dict[str | None, Key] = {
            it.key_id: _public_key(it.key)
            for it in self._client.get_jwk_set().keys
            if it.public_key_use in ("sig", None) and _algorithms(it.key)
        }
        if not keys:
            log.warning("the JWKS holds no usable public signing key")
        if len(keys) == 1:
            # A token need not name the only key.
            [keys[None]] = keys.values()
        return keys


def _is_protected(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    is_local = parts.scheme == "http" and parts.hostname in _LOOPBACK
    return is_local or (parts.scheme == "https" and bool(parts.hostname))
