"""A replica set whose members talk through loopback proxies, so that one can be cut off."""

import re
import select
import socket
import socketserver
import threading
from contextlib import ExitStack, contextmanager, suppress

from pymongo import MongoClient

from tests.support import servers
from tests.support.world import eventually
from truetally.cli.local.process import HOST, ServerProcess
from truetally.cli.local.replica_set import form_replica_set


class Proxy(socketserver.ThreadingTCPServer):
    """Stands before one member. Clients always get through, and members unless `barred`."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, member):
        super().__init__((HOST, 0), _Relay)
        self.member, self.log_path = member, member.log_path
        self.address = f"{HOST}:{self.server_address[1]}"
        self.barred = []


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, sender = self.server, None
        with suppress(OSError), socket.create_connection((HOST, proxy.member.port)) as member:
            other = {member: self.request, self.request: member}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                ready = select.select(list(other), [], [])[0]
                for end in ready:
                    if not (data := end.recv(1 << 16)):
                        return
                    sender = sender or _sender(data)
                    if any(it.port == sender for it in proxy.barred):
                        return
                    other[end].sendall(data)


def _sender(handshake):
    """The port of the member that opened the connection, or -1 for a client."""
    found = re.search(rb"hostInfo\0.{4}[^\0]*:(\d+)\0", handshake, re.DOTALL)
    return int(found[1]) if found else -1


class Network:
    def __init__(self, proxies):
        self.proxies = proxies
        hosts = ",".join(proxy.address for proxy in proxies)
        self.uri = f"mongodb://{hosts}/?replicaSet={servers.SET_NAME}"

    def cut_off(self, *side):
        rest = [proxy for proxy in self.proxies if proxy not in side]
        for near, far in ((side, rest), (rest, side)):
            for proxy in near:
                proxy.barred = [it.member for it in far]

    def heal(self):
        for proxy in self.proxies:
            proxy.barred = []


@contextmanager
def proxied_members(size=3):
    """Nobody calls an election or steps down unasked, so a primary that is cut off leads on."""
    with ExitStack() as stack:
        members = [
            stack.enter_context(servers.server("--replSet", servers.SET_NAME)) for _ in range(size)
        ]
        servers.in_parallel(ServerProcess.start, members)
        network = Network([stack.enter_context(Proxy(member)) for member in members])
        for proxy in network.proxies:
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            stack.callback(proxy.shutdown)
        settings = {"electionTimeoutMillis": 2000, "heartbeatIntervalMillis": 500}
        form_replica_set(servers.SET_NAME, network.proxies, settings=settings)
        with MongoClient(network.uri) as client:
            eventually(lambda: servers.voters(client) == size)
            config = client.admin.command("replSetGetConfig")["config"]
            config["version"] += 1
            config["settings"].update(electionTimeoutMillis=600_000, catchUpTimeoutMillis=500)
            client.admin.command("replSetReconfig", config)
        yield network
