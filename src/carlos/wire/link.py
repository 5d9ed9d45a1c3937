"""One connection to an app, and how it is made."""

import asyncio
import os
import socket
import stat
from collections.abc import Callable
from contextlib import suppress
from ssl import SSLContext
from typing import NamedTuple

from carlos.wire.channel import READ_AHEAD, Channel
from carlos.wire.errors import UpstreamError

Address = str | tuple[str, int]  # a unix socket's path, or an IP address and a port


class Tls(NamedTuple):
    context: SSLContext
    server_name: str


class Link(Channel):
    def __init__(self) -> None:
        super().__init__()
        self.answers = 0  # exchanges completed
        self.idle_since = 0.0
        self.on_closed: Callable[[Link], None] | None = None  # set while it waits in a pool

    def eof_received(self) -> bool:
        if self.on_closed:
            self.on_closed(self)
        return super().eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.on_closed:
            self.on_closed(self)
        elif exc is not None and not self.is_encrypted:
            self._salvage()
        super().connection_lost(exc)

    def close(self) -> None:
        self.on_closed = None
        self.transport.abort()

    def _salvage(self) -> None:
        """An app that refuses an upload and closes makes our write fail, with its answer unread."""
        with suppress(OSError):
            while data := os.read(self.fileno(), READ_AHEAD):
                self.received += len(data)
                self.buffer += data


async def dial(address: Address, backlog_wait: float, tls: Tls | None = None) -> Link:
    loop = asyncio.get_running_loop()
    try:
        if isinstance(address, str):
            sock = await _connect(address, backlog_wait)
            _, link = await loop.create_unix_connection(Link, sock=sock)
        else:
            context, name = tls or (None, None)
            async with asyncio.timeout(backlog_wait):
                _, link = await loop.create_connection(
                    Link, *address, ssl=context, server_hostname=name
                )
    except OSError as error:
        raise UpstreamError(f"cannot connect to the app: {error.strerror or error}") from error
    return link


async def _connect(path: str, backlog_wait: float) -> socket.socket:
    """A unix socket connects at once or not at all, so a full backlog can only be polled."""
    loop = asyncio.get_running_loop()
    deadline, pause = loop.time() + backlog_wait, 0.001
    while True:
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            _connect_without_following(sock, path)
        except OSError as error:
            sock.close()
            if not isinstance(error, BlockingIOError):
                raise
        else:
            return sock
        if loop.time() >= deadline:
            raise TimeoutError(f"its backlog stayed full for {backlog_wait:g}s")
        await asyncio.sleep(pause)
        pause = min(pause * 2, 0.05)


def _connect_without_following(sock: socket.socket, path: str) -> None:
    """An app could put a link to another's socket in place of its own."""
    handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISSOCK(os.fstat(handle).st_mode):
            raise OSError("that is not a socket")
        sock.connect(f"/proc/self/fd/{handle}")
    finally:
        os.close(handle)
