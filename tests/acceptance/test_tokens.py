import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from tests.support.sidecar import SECRET, bearer, refusal, token
from tests.support.world import eventually
from truetally.cli.main import main

REFUSED = 401, "Unauthenticated"
NAMED = {"jwt_secret": "", "jwt_issuer": "issuer", "jwt_audience": "statistics"}
CLAIMS = {"iss": "issuer", "aud": "statistics"}


def pem(key):
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_key().public_bytes(serialization.Encoding.PEM, form).decode()


def test_only_a_valid_token_is_let_in(sidecar, project):
    assert sidecar.query(project, headers=bearer(iat=int(time.time()) + 30)).status_code == 200
    tokens = [
        "not.a.token",
        token(key="another secret, which is just as long"),
        token(key=None, algorithm="none"),
        token(algorithm="HS512"),
        token(exp=None),
        token(exp=1),
        token(exp=float("inf")),
        token(exp=10**400),
        token(exp="99999999999"),
        token(nbf=int(time.time()) + 600),
        token(aud="another service"),
        token(None),
        token({"$ne": ""}),
        token(padding="x" * 17_000),
    ]
    for header in ("", "Bearer", f"Basic {token()}", *(f"Bearer {it}" for it in tokens)):
        headers = {"Authorization": header}
        for response in (
            sidecar.query(project, headers=headers),
            sidecar.get(project, f"events?access_token={token()}", headers=headers),
        ):
            assert refusal(response) == REFUSED, header
            assert response.headers["www-authenticate"] == "Bearer"
    assert "eyJ" not in sidecar.log


def test_an_issuers_clock_may_be_ahead_but_an_expired_token_gets_no_grace(sidecar, project):
    now = int(time.time())
    assert sidecar.query(project, headers=bearer(nbf=now + 30)).status_code == 200
    assert refusal(sidecar.query(project, headers=bearer(exp=now - 1))) == REFUSED


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({}, "Set exactly one"),
        ({"jwt_secret": SECRET, "jwks_url": "http://127.0.0.1/"}, "Set exactly one"),
        ({"jwt_secret": "short"}, "openssl rand"),
        ({"jwt_secret": pem(ec.generate_private_key(ec.SECP256R1()))}, "not a shared secret"),
        ({"jwks_url": "http://127.0.0.1/"}, "TRUETALLY_JWT_AUDIENCE"),
        ({**NAMED, "jwks_url": "ftp://127.0.0.1/"}, "https://"),
        ({**NAMED, "jwt_public_key": "key.pem"}, "PEM text"),
        ({**NAMED, "jwt_public_key": pem(rsa.generate_private_key(65537, 1024))}, "2048 bits"),
        ({"jwt_secret": SECRET, "cors_origins": "example.org"}, "TRUETALLY_CORS_ORIGINS"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_it_refuses_to_start_without_a_sound_key(site, settings, remedy, monkeypatch):
    monkeypatch.setattr("truetally.cli.commands.serve.log_to_stderr", lambda: None)
    named = {f"TRUETALLY_{name.upper()}": value for name, value in settings.items()}
    result = CliRunner().invoke(main, ["serve", "--json"], env={**site.environment(), **named})
    assert result.exit_code == 1
    assert json.loads(result.stdout)["error"] == "InvalidConfiguration"
    assert remedy in result.stderr


def test_a_public_key_checks_issuer_audience_and_algorithm(start_sidecar, project):
    key = rsa.generate_private_key(65537, 2048)
    sidecar = start_sidecar(**NAMED, jwt_public_key=pem(key), jwt_subject_claim="oid")

    def status(key=key, algorithm="RS256", **claims):
        headers = bearer("someone else", key, algorithm, **{**CLAIMS, "oid": "u1", **claims})
        return sidecar.query(project, headers=headers).status_code

    assert status() == 200
    for claim in ("iss", "aud"):
        assert status(**{claim: "other"}) == status(**{claim: None}) == 401
    assert status(oid=None) == status(SECRET, "HS256") == 401


@pytest.fixture
def issuer():
    """A JWKS server on this machine. It answers while `is_open` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.fetches.append(time.monotonic())
            server.is_open.wait(60)
            form = jwt.get_algorithm_by_name("ES256")
            keys = [
                {**form.to_jwk(key.public_key(), as_dict=True), "kid": name}
                for name, key in server.keys.items()
            ]
            self.send_response(200 if keys else 500)
            self.end_headers()
            self.wfile.write(json.dumps({"keys": keys}).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys, server.fetches, server.is_open = {}, [], threading.Event()
        server.is_open.set()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.is_open.set()
        server.shutdown()


def test_published_keys_rotate_without_stalls_or_storms(start_sidecar, issuer, project):
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("old", "new")}
    sidecar = start_sidecar(
        **NAMED,
        jwks_url=f"http://127.0.0.1:{issuer.server_port}/",
        jwks_retry_seconds=0.3,
        jwks_refresh_seconds=1,
    )
    signed = {it: bearer("u1", keys[it], "ES256", {"kid": it}, **CLAIMS) for it in keys}

    def status(name):
        headers = signed.get(name) or bearer("u1", keys["old"], "ES256", {"kid": name}, **CLAIMS)
        return sidecar.query(project, headers=headers).status_code

    assert status("old") == 503
    issuer.keys = {"old": keys["old"]}
    eventually(lambda: status("old") == 200)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(status, map(str, range(100)))) == {401}
        issuer.is_open.clear()
        fetches = len(issuer.fetches)
        waiting = pool.submit(eventually, lambda: status("new") == 200)
        eventually(lambda: len(issuer.fetches) > fetches)
        assert status("old") == 200
        issuer.keys = {"new": keys["new"]}
        issuer.is_open.set()
        waiting.result()
    eventually(lambda: status("old") == 401)
    assert len(issuer.fetches) <= 1 + (issuer.fetches[-1] - issuer.fetches[0]) / 0.3
