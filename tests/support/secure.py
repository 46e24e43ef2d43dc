"""Servers that demand a password and TLS, with keys made on the spot."""

import secrets
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from urllib.parse import quote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pymongo import MongoClient
from pymongo.errors import OperationFailure

from tests.support import servers
from tests.support.world import eventually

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
    """Its one user is `root`."""

    def __init__(self, folder, exits):
        write_keys(folder)
        self._folder, self._exits, self.password = folder, exits, secrets.token_hex(8)
        self.tls = f"tls=true&tlsCAFile={quote(str(folder / 'ca.pem'))}"

    def uri(self, user, database=""):
        return f"mongodb://{user}:{self.password}@{self.address}/{database}?authSource=admin&{self.tls}"

    def start(self, *arguments, program="mongod"):
        keys = self._folder
        secured = [
            *("--keyFile", keys / "keyfile"),
            *("--tlsMode", "requireTLS", "--tlsAllowConnectionsWithoutCertificates"),
            *("--tlsCertificateKeyFile", keys / "member.pem", "--tlsCAFile", keys / "ca.pem"),
        ]
        server = servers.server(*arguments, *map(str, secured), program=program)
        process = self._exits.enter_context(server)
        process.start()
        return process.address

    def start_set(self, name, *arguments):
        address = self.start("--replSet", name, *arguments)
        with self._before_any_user(address) as client:
            members = [{"_id": 0, "host": address}]
            client.admin.command("replSetInitiate", {"_id": name, "members": members})
            eventually(lambda: client.admin.command("hello")["isWritablePrimary"])
        return address

    def open_at(self, address):
        self.address = address
        with self._before_any_user(address) as client:
            client.admin.command("createUser", "root", pwd=self.password, roles=["root"])

    def _before_any_user(self, address):
        return MongoClient(f"mongodb://{address}/?directConnection=true&{self.tls}")


@contextmanager
def secure_server(folder):
    with ExitStack() as exits:
        secure = SecureServer(folder, exits)
        secure.open_at(secure.start_set(servers.SET_NAME))
        yield secure


@contextmanager
def secure_cluster(folder):
    with ExitStack() as exits:
        secure = SecureServer(folder, exits)
        config = secure.start_set("config", "--configsvr")
        secure.open_at(secure.start("--configdb", f"config/{config}", program="mongos"))
        with MongoClient(secure.uri("root")) as root:
            for name in ("shard0", "shard1"):
                root.admin.command("addShard", f"{name}/{secure.start_set(name, '--shardsvr')}")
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
