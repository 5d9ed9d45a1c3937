"""All that listens: the edge, the API with the console, Caddy, and a fleet's link."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from math import inf
from pathlib import Path
from ssl import SSLContext

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from carlos.control.api.application import add_routes, create_api
from carlos.control.api.guard import NamingClients
from carlos.control.api.reloading import Reloads
from carlos.control.context import Context
from carlos.edge.limits import EdgeLimits
from carlos.edge.server import Edge
from carlos.engine.fleet.router import LinkDoors
from carlos.model.timeouts import Timeouts
from carlos.server.caddy import CADDY_CONSOLE, CADDY_EDGE, CADDY_SOCKETS, AnsweringCaddy, Caddy, Tls
from carlos.server.handover import Handover
from carlos.server.options import Options
from carlos.server.sockets import CONSOLE, EDGE, LINK, Sockets, from_systemd, listen_at

log = logging.getLogger(__name__)

# The first edge judges a visitor's pace. Behind its buffers a slow one would look stalled.
_OF_THE_LINK = EdgeLimits(stall_timeout=inf)


class Front:
    def __init__(
        self, box: Context, options: Options, directory: Path, sockets: Sockets, reloads: Reloads
    ) -> None:
        self._box = box
        self._options = options
        self._directory = directory
        self._sockets = sockets
        self.console_url = f"http://{options.console_listen.from_this_machine()}"
        self._edge = Edge(
            box.router or box.instances,
            trusted_proxies=options.trusted_proxies,
            holds_lease=box.fleet.lease.holds if box.fleet else None,
        )
        self._api = create_api(box)
        self._api.state.reloads = reloads
        self._api.add_middleware(_WithConsole, box)
        self._changes: set[object] = set()
        self._api.add_middleware(_NotingChanges, self._changes)
        self._api.add_middleware(NamingClients, options.trusted_proxies)
        self._caddy: Caddy | None = None
        self._edges = [self._edge]
        self._of_edges: list[tuple[Edge, socket.socket, SSLContext | None]] = []
        self._of_api: list[socket.socket] = []

    @asynccontextmanager
    async def prepared(self, before: Handover) -> AsyncIterator[None]:
        """Set up the listeners and Caddy.

        Leave this block after the instances have stopped, so that their last responses arrive.
        """
        box, sockets = self._box, self._sockets
        self._of_edges.append((self._edge, sockets[EDGE], None))
        self._of_api.append(sockets[CONSOLE])
        async with AsyncExitStack() as stack:
            if self._options.tls:
                await stack.enter_async_context(self._running_caddy(self._options.tls, before))
            stack.push_async_callback(self._close_edges)
            if box.fleet and box.router:
                self._of_api.append(listen_at(to_api := self._directory / "api.sock"))
                inner = Edge(
                    LinkDoors(box.router, str(to_api)),
                    limits=_OF_THE_LINK,
                    holds_lease=box.fleet.lease.holds,
                )
                self._edges.append(inner)
                self._of_edges.append((inner, sockets[LINK], box.fleet.link.server))
                await stack.enter_async_context(box.router.running(Timeouts().drain))
            yield

    @asynccontextmanager
    async def open(self, before: Handover) -> AsyncIterator[None]:
        for descriptor, received in before.connections.items():
            await self._edge.take_over(socket.socket(fileno=descriptor), bytes.fromhex(received))
        for edge, listener, tls in self._of_edges:
            await edge.start(listener.dup(), tls)
        async with serving_api(self._api, [listener.dup() for listener in self._of_api]):
            try:
                yield
            finally:
                for listener in (*self._sockets.values(), *self._of_api):
                    listener.close()
                for edge in self._edges:
                    edge.stop_accepting()

    def pause(self) -> None:
        for edge in self._edges:
            edge.pause()

    async def resume(self) -> None:
        for edge in self._edges:
            await edge.resume()

    def busy(self) -> set[object]:
        """All that a reload would cut short, but for streams."""
        of_members = self._box.instances.background_work() | {*self._api.state.operations}
        return of_members.union(self._changes, *(edge.busy() for edge in self._edges))

    async def hand_over(self) -> Handover:
        """Give up the listeners, the idle connections and Caddy. Call `pause` first."""
        handover = Handover({name: os.dup(one.fileno()) for name, one in self._sockets.items()})
        for edge in self._edges:
            for connection, received in edge.hand_over():
                handover.connections[connection.detach()] = received.hex()
        if self._caddy:
            await self._caddy.hand_over(handover)
        return handover

    @asynccontextmanager
    async def _running_caddy(self, tls: Tls, before: Handover) -> AsyncIterator[None]:
        box, sockets, directory = self._box, self._sockets, self._directory
        for name in CADDY_SOCKETS:
            sockets[name] = sockets.get(name) or listen_at(directory / name)
        self._of_edges.append((self._edge, sockets[CADDY_EDGE], None))
        self._of_api.append(sockets[CADDY_CONSOLE])
        of_systemd = from_systemd(self._options)
        caddy = Caddy(tls, box.site, box.layout.caddy, directory, self.console_url, of_systemd)
        self._caddy, console_host = caddy, box.site.console_host
        box.more_checks.append(caddy.check)
        async with caddy.running(before):
            hosts = box.declared.hosts
            self._api.add_middleware(AnsweringCaddy, caddy.question_path, console_host, hosts)
            where = tls.https, box.site.url(console_host)
            log.info("serving HTTPS on %s, with the console at %s", *where)
            yield

    async def _close_edges(self) -> None:
        await asyncio.gather(*(edge.close() for edge in self._edges))


class _NotingChanges:
    """Keeps a set of the open requests that may change something, such as an upload."""

    def __init__(self, app: ASGIApp, changes: set[object]) -> None:
        self._app = app
        self._changes = changes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = object()
        if scope["method"] != "GET":
            self._changes.add(request)
        try:
            await self._app(scope, receive, send)
        finally:
            self._changes.discard(request)


class _WithConsole:
    """Sends the console's paths past the API, because the console has its own sign-in.

    Each is made ready at its first request, as that would add to every start. A thread does it,
    as it would hold up every visitor for a tenth of a second.
    """

    def __init__(self, app: ASGIApp, box: Context) -> None:
        self._api = app
        self._box = box
        self._ready: dict[bool, ASGIApp] = {}  # by whether it is the console
        self._making = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_ours = scope["path"] in ("/", "/console") or scope["path"].startswith("/console/")
        if is_ours not in self._ready:
            async with self._making:
                if is_ours not in self._ready:
                    made = await asyncio.to_thread(self._make_ready, is_ours, scope["app"])
                    self._ready[is_ours] = made
        await self._ready[is_ours](scope, receive, send)

    def _make_ready(self, is_console: bool, api: FastAPI) -> ASGIApp:
        if is_console:
            from carlos.control.console.application import create_console

            return create_console(self._box)
        add_routes(api)
        return self._api


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the box's


@asynccontextmanager
async def serving_api(api: FastAPI, listeners: list[socket.socket]) -> AsyncIterator[None]:
    config = uvicorn.Config(
        api,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve(listeners))
    try:
        yield
    finally:
        server.should_exit = True
        await api.state.operations.cancel()  # while their clients can still be told
        await task
        await api.state.operations.cancel()
