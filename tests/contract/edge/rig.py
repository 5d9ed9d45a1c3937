"""A real edge between a visitor and an app that the test plays, with the simplest of doors."""

import asyncio
import socket
import struct
from contextlib import asynccontextmanager, suppress

from carlos.base.http.upstream import Upstream
from carlos.edge.limits import EdgeLimits
from carlos.edge.server import Edge
from carlos.model.errors import NotFound, Unavailable
from tests.contract.http.peers import Peer, an_app, until

STREAM = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
NEVER = 600


def request(*lines, method="GET", target="/", version="1.1", host="app.test", body=b""):
    lines = [f"{method} {target} HTTP/{version}", f"Host: {host}", *lines]
    if body:
        lines.append(f"Content-Length: {len(body)}")
    return "\r\n".join([*lines, "", ""]).encode() + body


def post(*lines, **options):
    return request(*lines, method="POST", **options)


class FakeStay:
    version, mark = b"v1", b"v"

    def __init__(self, doors):
        self._doors = doors
        self.upstream = doors.upstream
        self.on_cut = None
        self.leaves = 0

    def confirmation(self):
        return None

    def leave(self):
        self.leaves += 1

    async def process_died(self):
        return await self._doors.process_died()


class FakeDoors:
    def __init__(self, upstream):
        self.upstream = upstream
        self.awake = asyncio.Event()
        self.awake.set()
        self.failure = None
        self.static = None
        self.held = 0
        self.entries = []
        self.stays = []
        self.logged = []

    @property
    def in_flight(self):
        return sum(not stay.leaves for stay in self.stays)

    def files(self, host):
        return self.static

    async def visit(self, host, target, user_agent, method):
        self.entries.append(("visit", host, target, user_agent))
        self.held += 1
        try:
            await self.awake.wait()
        finally:
            self.held -= 1
        return self._admit(host)

    def log_request(self, host, line):
        self.logged.append((host, line))

    def sidecar(self, host):
        self.entries.append(("sidecar", host))
        if not self.awake.is_set():
            raise Unavailable("asleep")
        return self._admit(host)

    async def process_died(self):
        return False

    def _admit(self, host):
        if host != "app.test":
            raise NotFound(host)
        if self.failure:
            raise self.failure
        self.stays.append(FakeStay(self))
        return self.stays[-1]


class Rig:
    def __init__(self, app, doors, edge, address):
        self.app, self.doors, self.edge, self.address = app, doors, edge, address
        self.visitors = []

    async def send(self, data):
        """A new visitor, who has sent this."""
        visitor = Peer(*await asyncio.open_connection(*self.address))
        self.visitors.append(visitor)
        visitor.send(data)
        return visitor

    async def begin(self, data):
        """Both ends of an exchange whose head the app has read."""
        visitor = await self.send(data)
        app = await self.app.accept()
        await app.head()
        return visitor, app

    async def seen_by_app(self, data):
        await self.send(data)
        return await (await self.app.accept()).answer()

    async def nothing_in_flight(self):
        await until(lambda: not self.doors.in_flight and not self.doors.held)


@asynccontextmanager
async def a_rig(*, listening=True, trusted_proxies=(), **limits):
    async with an_app(listening=listening) as app:
        doors = FakeDoors(Upstream(app.path, moment=NEVER, idle_life=NEVER))
        limits = EdgeLimits(**{"check_interval": 0.01, "flush_timeout": 0} | limits)
        edge = Edge(doors, trusted_proxies=trusted_proxies, limits=limits)
        listener = socket.create_server(("127.0.0.1", 0))
        rig = Rig(app, doors, edge, listener.getsockname())
        await edge.start(listener)
        try:
            yield rig
        finally:
            await edge.close()
            doors.upstream.close()
            for visitor in rig.visitors:
                visitor.close()
        assert all(stay.leaves == 1 for stay in doors.stays)


def reset(visitor):
    sock = visitor.writer.get_extra_info("socket")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    visitor.close()


async def flood(peer, limit=256 * 2**20):
    """Send until the far side stops taking it, and return how much that was."""
    sent, block = 0, bytes(2**18)
    with suppress(TimeoutError, ConnectionError):
        while sent < limit and not peer.writer.is_closing():
            peer.send(block)
            sent += len(block)
            await asyncio.wait_for(peer.writer.drain(), 0.3)
    return sent
