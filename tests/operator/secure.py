"""A replica set that demands a password and TLS, with keys made on the spot."""

import secrets
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from urllib.parse import quote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pymongo import MongoClient
from pymongo.errors import OperationFailure

from tests import servers
from tests.world import eventually

PEM = serialization.Encoding.PEM


def certificate(name, key, issuer_key, extension):
    def named(text):
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        named("authority"),
        named(name),
        key.public_key(),
        x509.random_serial_number(),
        now - timedelta(days=1),
        now + timedelta(days=90),
    )
    return (
        builder.add_extension(extension, False).sign(issuer_key, hashes.SHA256()).public_bytes(PEM)
    )


def write_keys(folder):
    authority, member = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    private = member.private_bytes(
        PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    files = {
        "ca.pem": certificate("authority", authority, authority, x509.BasicConstraints(True, None)),
        "member.pem": certificate("127.0.0.1", member, authority, loopback) + private,
        "keyfile": secrets.token_hex(64).encode(),
    }
    for name, content in files.items():
        (folder / name).touch(0o600)
        (folder / name).write_bytes(content)


class SecureServer:
    def __init__(self, address, authority):
        self.address, self.password = address, secrets.token_hex(8)
        self.tls = f"tls=true&tlsCAFile={quote(str(authority))}"

    def uri(self, user, database=""):
        options = f"replicaSet={servers.SET_NAME}&authSource=admin&{self.tls}"
        return f"mongodb://{user}:{self.password}@{self.address}/{database}?{options}"


@contextmanager
def secure_server(folder):
    """Its one user is `root`."""
    write_keys(folder)
    arguments = [
        *("--replSet", servers.SET_NAME, "--auth", "--keyFile", folder / "keyfile"),
        *("--tlsMode", "requireTLS", "--tlsAllowConnectionsWithoutCertificates"),
        *("--tlsCertificateKeyFile", folder / "member.pem", "--tlsCAFile", folder / "ca.pem"),
    ]
    with servers.server(*map(str, arguments)) as process:
        process.start()
        secure = SecureServer(process.address, folder / "ca.pem")
        with MongoClient(
            f"mongodb://{process.address}/?directConnection=true&{secure.tls}"
        ) as first:
            members = [{"_id": 0, "host": process.address}]
            first.admin.command("replSetInitiate", {"_id": servers.SET_NAME, "members": members})
            eventually(lambda: first.admin.command("hello")["isWritablePrimary"])
            first.admin.command("createUser", "root", pwd=secure.password, roles=["root"])
        yield secure


def run_plan(client, plan):
    """Runs the commands of `init --print --json`."""
    for step in plan["commands"]:
        try:
            reply = client[step["database"]].command(step["command"])
        except OperationFailure as error:
            if error.code not in step["harmless_codes"]:
                raise
        else:
            assert "writeErrors" not in reply
