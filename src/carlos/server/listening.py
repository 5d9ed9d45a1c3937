"""The box's listening sockets, and the API's server."""

import asyncio
import os
import re
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from carlos.model.addresses import Address
from carlos.model.errors import CarlosError

_BACKLOG = 4096


def listen(address: Address, option: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise CarlosError(
            f"cannot listen on {address}: {reason}", f"pass a free HOST:PORT as {option}"
        ) from None


def listen_at(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)
    return socket.create_server(str(path), family=socket.AF_UNIX, backlog=_BACKLOG)


def bound_address(listener: socket.socket) -> Address:
    return Address(*listener.getsockname()[:2])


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


def tell_systemd_ready() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(b"READY=1", re.sub("^@", "\0", address))
