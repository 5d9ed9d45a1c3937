"""Connections to an app: making one, keeping idle ones for reuse, and the box's own requests."""

import asyncio
import errno
import os
import re
import select
import socket
import stat
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from ssl import SSLContext
from time import monotonic
from typing import NamedTuple

from carlos.base.http.channel import READ_AHEAD, Channel
from carlos.base.http.messages import (
    MAX_BODY,
    Body,
    ProtocolError,
    Reply,
    UpstreamError,
    read_response,
    response_body,
)

Address = str | tuple[str, int]  # a unix socket's path, or an IP address and a port
NewSocket = Callable[[int], Awaitable[socket.socket]]  # of a family, in the app's own network
MAX_IDLE_CONNECTIONS = 256
_LINGER = 0.5
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


class Tls(NamedTuple):
    context: SSLContext
    server_name: str


class AppConnection(Channel):
    def __init__(self) -> None:
        super().__init__()
        self.answers = 0  # exchanges completed
        self.idle_since = 0.0
        self.on_closed: Callable[[AppConnection], None] | None = None  # set while it is idle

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
        """Read what is left after a failed write.

        An app that refuses an upload and closes has already sent its answer.
        """
        with suppress(OSError):
            while data := os.read(self.fileno(), READ_AHEAD):
                self.received += len(data)
                self.buffer += data


async def dial(
    address: Address,
    backlog_wait: float,
    tls: Tls | None = None,
    new_socket: NewSocket | None = None,
) -> AppConnection:
    loop = asyncio.get_running_loop()
    try:
        if isinstance(address, str):
            sock = await _connect(address, backlog_wait)
            _, connection = await loop.create_unix_connection(AppConnection, sock=sock)
        elif new_socket:
            sock = await _connect_inside(new_socket, address, backlog_wait)
            _, connection = await loop.create_connection(AppConnection, sock=sock)
        else:
            context, name = tls or (None, None)
            async with asyncio.timeout(backlog_wait):
                _, connection = await loop.create_connection(
                    AppConnection, *address, ssl=context, server_hostname=name
                )
    except OSError as error:
        raise UpstreamError(f"cannot connect to the app: {error.strerror or error}") from error
    return connection


async def _connect_inside(
    new_socket: NewSocket, address: tuple[str, int], backlog_wait: float
) -> socket.socket:
    sock = await new_socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
    try:
        sock.connect_ex(address)
        # On loopback the outcome is known by now, unless the backlog is full.
        if (code := sock.connect_ex(address)) == errno.EALREADY:
            async with asyncio.timeout(backlog_wait):
                await asyncio.get_running_loop().sock_connect(sock, address)
        elif code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


async def _connect(path: str, backlog_wait: float) -> socket.socket:
    """Connect to a unix socket. That succeeds at once or fails, so a full backlog is polled."""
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
    """Connect without following a link, which an app could point at another's socket."""
    handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISSOCK(os.fstat(handle).st_mode):
            raise OSError("that is not a socket")
        sock.connect(f"/proc/self/fd/{handle}")
    finally:
        os.close(handle)


class Upstream:
    """An app's address, and the idle connections that wait there for another request.

    An app may close an idle connection just as a request is sent on it. A repeatable request is
    then sent again. Any other would be lost, so it only gets a connection that was used a moment
    ago, to an app that has been seen to keep its connections open and never to close one early.
    """

    def __init__(
        self,
        address: Address,
        *,
        tls: Tls | None = None,
        new_socket: NewSocket | None = None,
        keeps_alive: bool = False,
        backlog_wait: float = 30.0,
        moment: float = 0.5,
        idle_life: float = 4.0,
    ) -> None:
        self._address = address
        self._tls = tls
        self._new_socket = new_socket
        self._backlog_wait = backlog_wait
        self._moment = moment
        self._idle_life = idle_life
        self._idle: list[AppConnection] = []  # oldest first
        self._expiry: asyncio.TimerHandle | None = None
        self._keeps_alive = self._is_known = keeps_alive
        self._closes_early = False
        self._closed = False

    async def connect(self) -> AppConnection:
        """A new connection. Raises UpstreamError, in which case nothing was sent."""
        return await dial(self._address, self._backlog_wait, self._tls, self._new_socket)

    def reuse(self, repeatable: bool) -> AppConnection | None:
        """An idle connection that is safe for such a request, if there is one."""
        if not self._idle:
            return None
        connection = self._idle.pop()
        connection.on_closed = None
        if connection.buffer:  # the app sent something unasked, most likely that it is closing
            connection.close()
            return None
        if repeatable or self._is_dependable(connection):
            return connection
        # Not put back: an app that serves one connection at a time would never get to the new one.
        if self._keeps_alive or self._closes_early:
            connection.close()
        else:
            connection.loop.call_later(self._moment, self._note_if_still_open, connection)
        return None

    def release(self, connection: AppConnection) -> None:
        """Take back a connection whose request and response have both ended."""
        spoiled = connection.ended or connection.buffer or connection.unsent or connection.congested
        if spoiled or self._closed or len(self._idle) >= MAX_IDLE_CONNECTIONS:
            connection.close()
            return
        if connection.answers:
            self._keeps_alive = True
        if connection.paused:
            connection.resume()
        connection.answers += 1
        connection.idle_since = monotonic()
        connection.on_closed = self._discard
        self._idle.append(connection)
        if self._expiry is None:
            self._expiry = connection.loop.call_later(self._idle_life, self._expire)

    def close(self) -> None:
        """Close the idle connections and keep no more. Those in use are left to finish."""
        self._closed = True
        if self._expiry:
            self._expiry.cancel()
        while self._idle:
            self._idle.pop().close()

    def _is_dependable(self, connection: AppConnection) -> bool:
        return (
            self._keeps_alive
            and not self._closes_early
            and monotonic() - connection.idle_since < self._moment
            and not connection.transport.is_closing()
            and not connection.poll(select.POLLIN)
        )

    def _note_if_still_open(self, connection: AppConnection) -> None:
        """Learn whether an app that gets only POSTs keeps its connections open."""
        if not connection.ended:
            self._keeps_alive = True
        connection.close()

    def _discard(self, connection: AppConnection) -> None:
        if not self._is_known and monotonic() - connection.idle_since < 1.5 * self._moment:
            self._closes_early = True
        self._idle.remove(connection)
        connection.close()

    def _expire(self) -> None:
        self._expiry = None
        while self._idle:
            oldest = self._idle[0]
            life_left = oldest.idle_since + self._idle_life - monotonic()
            if life_left > 0:
                self._expiry = oldest.loop.call_later(life_left, self._expire)
                return
            self._idle.pop(0).close()


async def fetch(
    upstream: Upstream,
    method: str,
    target: str,
    headers: Mapping[str, str],
    content: bytes = b"",
    *,
    head_only: bool = False,
) -> Reply:
    """Send one request, once, on a new connection. The caller sets the timeout.

    The response is read to its end and its first 64 KiB are kept, unless `head_only` is set.
    """
    request = _encode(method, target, headers, len(content)) + content
    connection, linger = await upstream.connect(), False
    try:
        connection.write(request)
        response = await read_response(connection)
        body = (
            b"" if head_only else await _read(response_body(response, method.encode()), connection)
        )
        linger = head_only
    except ProtocolError as error:
        raise UpstreamError(f"no valid answer from the app: {error}") from error
    finally:
        if linger:  # otherwise the app would log a broken pipe for each probe
            connection.write_eof()  # a server that takes one at a time is waiting for this
            connection.closing = True
            connection.loop.call_later(_LINGER, connection.close)
        else:
            connection.close()
    return Reply(response.status, response.text_headers(), body)


def _encode(method: str, target: str, headers: Mapping[str, str], length: int) -> bytes:
    lines = [f"{method} {target} HTTP/1.1"]
    if not any(name.lower() == "host" for name in headers):
        lines.append("Host: localhost")
    lines += [f"{name}: {value}" for name, value in headers.items()]
    if method in ("POST", "PUT", "PATCH"):
        lines.append(f"Content-Length: {length}")
    if any(_CONTROL_CHARACTER.search(line) for line in lines):
        raise UpstreamError(f"the request for {target!r} contains a control character")
    return "\r\n".join([*lines, "Connection: close", "", ""]).encode()


async def _read(body: Body, connection: AppConnection) -> bytes:
    kept = b""
    while data := await body.read(connection):
        kept += data[: MAX_BODY - len(kept)]
    return kept
