"""The edge's listeners and connections, and the order in which they shut down."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from functools import partial
from ssl import SSLContext
from time import monotonic

from carlos.base.http.messages import CONTINUE, ProtocolError, UpstreamError
from carlos.edge import tcp
from carlos.edge.client import Batch, Client, FencedClient
from carlos.edge.doors import Doors
from carlos.edge.exchange import Exchange
from carlos.edge.file_responses import Responder
from carlos.edge.headers import Networks, Origin
from carlos.edge.limits import EdgeLimits
from carlos.edge.static import Static
from carlos.edge.watch import Watch
from carlos.model.errors import NoProcess, NotFound, Unavailable
from carlos.model.screen import Answered

log = logging.getLogger(__name__)

BACKLOG = 4096
_DEFAULT_LIMITS = EdgeLimits()

_Listener = tuple[socket.socket, SSLContext | None]


class Edge:
    """The HTTP proxy.

    To shut it down, call `stop_accepting`, let the open requests end or cut them, and call `close`.
    For a reload, first call `pause`, wait until nothing is `busy`, and call `hand_over`.
    """

    def __init__(
        self,
        doors: Doors,
        *,
        trusted_proxies: Networks = (),
        limits: EdgeLimits = _DEFAULT_LIMITS,
        holds_lease: Callable[[], bool] | None = None,
    ) -> None:
        self._doors = doors
        self._trusted_proxies = trusted_proxies
        self._limits = limits
        self._batch = Batch()
        self._static = Static()
        self._new_client = partial(FencedClient, holds_lease) if holds_lease else Client
        self._servers: dict[asyncio.AbstractServer, _Listener] = {}
        self._paused: list[_Listener] = []
        self._held: asyncio.Event | None = None
        self._expects_until = 0.0  # requests of other boxes, which a pause does not hold
        self._clients: dict[Client, Watch] = {}
        self._next_check: asyncio.TimerHandle | None = None
        self._stopping = False

    async def start(self, sock: socket.socket, tls: SSLContext | None = None) -> None:
        """Serve a bound socket, which now belongs to the edge.

        A unix one is for our own proxy, and one with `tls` for the other boxes. Both are trusted.
        """
        if sock.family != socket.AF_UNIX:
            tcp.detect_vanished_peers(sock, self._limits)
        server = await asyncio.get_running_loop().create_server(
            self._client, sock=sock, ssl=tls, backlog=BACKLOG
        )
        self._servers[server] = sock, tls

    def pause(self) -> None:
        """Begin no request. New connections wait in the kernel, and open ones here."""
        self._held = asyncio.Event()
        self._paused += [(sock.dup(), tls) for sock, tls in self._servers.values()]
        if any(tls for _, tls in self._paused):  # a handshake may be under way
            self._expects_until = monotonic() + self._limits.crossing_time
        self._close_listeners()
        for client in self._clients:
            self._hold(client)

    async def resume(self) -> None:
        if held := self._held:
            self._held = None
            for client in self._clients:
                client.held = None
            held.set()
        while self._paused:
            await self.start(*self._paused.pop())

    def busy(self) -> set[object]:
        """The requests that are open or not yet sent in full, but for streams."""
        now = monotonic()
        for client in self._clients:
            self._hold(client)
        expected: set[object] = {self} if now < self._expects_until else set()
        return expected | {
            client.request or client
            for client in self._clients
            if not (client.lost or client.is_stream(now))
            and (client.unsent or client.transport.get_write_buffer_size() or _is_serving(client))
        }

    def hand_over(self) -> list[tuple[socket.socket, bytes]]:
        """Cut open requests, and give up the other connections, each with what it has sent."""
        connections = []
        for client in self._clients:
            if client.lost or client.closing:
                continue
            client.flush()
            if client.request:
                client.cut()
            elif client.is_encrypted or client.transport.get_write_buffer_size():
                client.hang_up()
            else:
                connections.append((socket.socket(fileno=os.dup(client.fileno())), client.buffer))
                client.closing = True
                client.transport.abort()
        return connections

    async def take_over(self, connection: socket.socket, received: bytes) -> None:
        """Serve a connection that another edge has handed over."""
        client = self._client()
        client.buffer = received
        await client.loop.connect_accepted_socket(lambda: client, connection)

    def stop_accepting(self) -> None:
        """Close the listener and idle connections. Busy ones close after their response."""
        self._stopping = True
        self._close_listeners()
        while self._paused:
            self._paused.pop()[0].close()
        for client in self._clients:
            client.last_request = True
            if client.request is None and not client.buffer:
                client.hang_up()

    async def close(self) -> None:
        """Give responses a moment to arrive, then end every connection and open request."""
        self.stop_accepting()
        deadline = monotonic() + self._limits.flush_timeout
        while monotonic() < deadline and not all(map(_is_finished, self._clients)):
            await asyncio.sleep(0.01)
        for client in self._clients:
            client.cut()
            if not client.lost and client.transport.get_write_buffer_size():
                client.reset()
            client.transport.abort()
        await asyncio.gather(*(client.task for client in self._clients), return_exceptions=True)
        self._clients.clear()
        if self._next_check:
            self._next_check.cancel()

    def _close_listeners(self) -> None:
        while self._servers:
            self._servers.popitem()[0].close()

    def _hold(self, client: Client) -> None:
        if not client.is_encrypted:
            client.held = self._held
        elif self._held and not (client.responding or client.last_request or client.closing):
            self._expects_until = monotonic() + self._limits.crossing_time
            client.last_request = bool(client.received)  # because TLS cannot be handed over
            if client.last_request and not client.request:
                # The other box then sends no more here, yet a request on its way is not harmed.
                client.write(CONTINUE)

    def _client(self) -> Client:
        return self._new_client(self._limits, self._batch, self._welcome)

    def _welcome(self, client: Client) -> None:
        client.last_request = self._stopping
        self._hold(client)
        client.task = client.loop.create_task(self._serve(client))
        self._clients[client] = Watch(client)
        if self._next_check is None:
            self._schedule_check()

    async def _serve(self, client: Client) -> None:
        try:
            await self._serve_requests(client)
        except ProtocolError as error:
            client.refuse(error.status, str(error))
        except Answered as answer:
            client.refuse(answer.status, str(answer), {"cache-control": "no-store"})
        except NotFound:
            client.refuse(404, "there is no app at this host")
        except Unavailable as error:
            retry = {"retry-after": str(error.retry_after)}
            client.refuse(503, "the app is unavailable; try again shortly", retry)
        except UpstreamError as error:
            log.warning("%s: %s", _describe(client), error)
            client.refuse(502, "the app did not answer")
        except Exception:
            log.exception("%s: failed", _describe(client))
            client.refuse(500, "internal error")
        else:
            client.hang_up()
        finally:
            if client.host:
                self._doors.log_request(client.host, client.log_line())

    async def _serve_requests(self, client: Client) -> None:
        peer = client.transport.get_extra_info("peername")
        if peer is None:
            return  # it was reset before we accepted it
        is_ours = client.is_encrypted or not isinstance(peer, tuple)
        origin = Origin(None if is_ours else peer[0], self._trusted_proxies)
        while request := await client.next_request():
            host = client.host = origin.route(request)
            answer: Responder | Exchange | None = None
            if files := self._doors.files(host):
                answer = await self._static.serve(client, request, files)
            if answer is None:
                answer = Exchange(client, origin, request, host)
                try:
                    await answer.run(self._doors)
                except NoProcess:  # it became a static site while the request waited
                    files = self._doors.files(host)
                    answer = await self._static.serve(client, request, files) if files else None
                    if answer is None:
                        raise
            client.host = ""
            self._doors.log_request(host, client.log_line())
            if not answer.keep_alive:
                return
            del answer, request, files  # an idle connection should not pin the last upload

    def _schedule_check(self) -> None:
        loop = asyncio.get_running_loop()
        self._next_check = loop.call_later(self._limits.check_interval, self._check, monotonic())

    def _check(self, previous: float) -> None:
        now = monotonic()
        for client, watch in list(self._clients.items()):
            if client.lost:
                del self._clients[client]
                continue
            try:
                watch.check(now, now - previous)
            except Exception:
                log.exception("%s: could not be checked", _describe(client))
                client.transport.abort()
        self._next_check = None
        if self._clients:
            self._schedule_check()


def _is_serving(client: Client) -> bool:
    return client.request is not None and not client.closing


def _is_finished(client: Client) -> bool:
    return client.lost or (client.closing and not tcp.undelivered(client))


def _describe(client: Client) -> str:
    """Describe a client's request for the log. The query is left out, as it may hold a secret."""
    request = client.request
    if request is None:
        return "a connection"
    path = request.target.partition(b"?")[0][:200]
    described = b"%b %b%b" % (request.method, request.values.get(b"host", b""), path)
    return described.decode("ascii", "backslashreplace")
