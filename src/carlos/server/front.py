"""All that listens: the edge, the API with the console, Caddy, and a fleet's link."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import cached_property
from math import inf
from pathlib import Path
from ssl import SSLContext

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from carlos.base.process.launcher import Launcher
from carlos.control.api.application import create_api
from carlos.control.api.guard import NamingClients
from carlos.control.context import Context
from carlos.edge.limits import EdgeLimits
from carlos.edge.server import Edge
from carlos.engine.fleet.router import LinkDoors
from carlos.model.timeouts import Timeouts
from carlos.server.caddy import AnsweringCaddy, Caddy, Tls
from carlos.server.options import Options
from carlos.server.sockets import listen_at

log = logging.getLogger(__name__)

# The first edge judges a visitor's pace. Behind its buffers a slow one would look stalled.
_OF_THE_LINK = EdgeLimits(stall_timeout=inf)


class Front:
    def __init__(self, box: Context, options: Options, directory: Path) -> None:
        self._box = box
        self._options = options
        self._directory = directory
        self.console_url = f"http://{options.console_listen.from_this_machine()}"
        self._edge = Edge(
            box.router or box.instances,
            trusted_proxies=options.trusted_proxies,
            holds_lease=box.fleet.lease.holds if box.fleet else None,
        )
        self._api = create_api(box)
        self._api.add_middleware(_WithConsole, box)
        self._api.add_middleware(NamingClients, options.trusted_proxies)
        self._of_edges: list[tuple[Edge, socket.socket, SSLContext | None]] = []
        self._of_api: list[socket.socket] = []

    @asynccontextmanager
    async def prepared(
        self,
        edge: socket.socket,
        console: socket.socket,
        link: socket.socket | None,
        launcher: Launcher,
    ) -> AsyncIterator[None]:
        """Set up the listeners and Caddy.

        Leave this block after the instances have stopped, so that their last responses arrive.
        """
        box = self._box
        self._of_edges.append((self._edge, edge, None))
        self._of_api.append(console)
        async with AsyncExitStack() as stack:
            if self._options.tls:
                await stack.enter_async_context(self._caddy(self._options.tls).running(launcher))
                where = self._options.tls.https, box.site.url(box.site.console_host)
                log.info("serving HTTPS on %s, with the console at %s", *where)
            stack.push_async_callback(self._close_edges)
            if link and box.fleet and box.router:
                self._of_api.append(listen_at(to_api := self._directory / "api.sock"))
                inner = Edge(
                    LinkDoors(box.router, str(to_api)),
                    limits=_OF_THE_LINK,
                    holds_lease=box.fleet.lease.holds,
                )
                self._of_edges.append((inner, link, box.fleet.link.server))
                await stack.enter_async_context(box.router.running(Timeouts().drain))
            yield

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        for edge, listener, tls in self._of_edges:
            await edge.start(listener, tls)
        async with serving_api(self._api, self._of_api):
            try:
                yield
            finally:
                for edge, *_ in self._of_edges:
                    edge.stop_accepting()

    def _caddy(self, tls: Tls) -> Caddy:
        box = self._box
        caddy = Caddy(tls, box.site, box.layout.caddy, self._directory, self.console_url)
        hosts = box.declared.hosts
        self._api.add_middleware(AnsweringCaddy, caddy.question_path, box.site.console_host, hosts)
        box.more_checks.append(caddy.check)
        self._of_edges.append((self._edge, listen_at(caddy.edge_socket), None))
        self._of_api.append(listen_at(caddy.console_socket))
        return caddy

    async def _close_edges(self) -> None:
        await asyncio.gather(*(edge.close() for edge in {edge for edge, *_ in self._of_edges}))


class _WithConsole:
    """Sends the console's paths past the API, because the console has its own sign-in."""

    def __init__(self, app: ASGIApp, box: Context) -> None:
        self._api = app
        self._box = box

    @cached_property
    def _console(self) -> ASGIApp:
        """The console is loaded at its first request, as it would add to every start."""
        from carlos.control.console.application import create_console

        return create_console(self._box)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_ours = scope["path"] in ("/", "/console") or scope["path"].startswith("/console/")
        await (self._console if is_ours else self._api)(scope, receive, send)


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
