"""One connection to an app, and how it is made.

An app's address, and the keep-alive connections that wait there for another request.

An app may close an idle connection just as a request sets out on it. A repeatable request is then
sent again. Any other would be lost, so it only gets a connection that was used a moment ago, from
an app that has been seen to keep its connections open and never to drop one in a hurry.

The box's own requests to an app: ticks and probes.
"""

import asyncio
import os
import re
import select
import socket
import stat
from collections.abc import Callable, Mapping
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


class Tls(NamedTuple):
    context: SSLContext
    server_name: str


class AppConnection(Channel):
    def __init__(self) -> None:
        super().__init__()
        self.answers = 0  # exchanges completed
        self.idle_since = 0.0
        self.on_closed: Callable[[AppConnection], None] | None = (
            None  # set while it waits in a pool
        )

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


async def dial(address: Address, backlog_wait: float, tls: Tls | None = None) -> AppConnection:
    loop = asyncio.get_running_loop()
    try:
        if isinstance(address, str):
            sock = await _connect(address, backlog_wait)
            _, link = await loop.create_unix_connection(AppConnection, sock=sock)
        else:
            context, name = tls or (None, None)
            async with asyncio.timeout(backlog_wait):
                _, link = await loop.create_connection(
                    AppConnection, *address, ssl=context, server_hostname=name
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


MAX_IDLE_LINKS = 256


class Upstream:
    def __init__(
        self,
        address: Address,
        *,
        tls: Tls | None = None,
        keeps_alive: bool = False,
        backlog_wait: float = 30.0,
        moment: float = 0.5,
        idle_life: float = 4.0,
    ) -> None:
        self._address = address
        self._tls = tls
        self._backlog_wait = backlog_wait
        self._moment = moment
        self._idle_life = idle_life
        self._idle: list[AppConnection] = []  # oldest first
        self._expiry: asyncio.TimerHandle | None = None
        self._keeps_alive = keeps_alive
        self._hasty = False
        self._closed = False

    async def connect(self) -> AppConnection:
        """A new connection. Raises UpstreamError, in which case nothing was sent."""
        return await dial(self._address, self._backlog_wait, self._tls)

    def reuse(self, repeatable: bool) -> AppConnection | None:
        """An idle connection that is safe for such a request, if there is one."""
        if not self._idle:
            return None
        link = self._idle.pop()
        link.on_closed = None
        if link.buffer:  # it spoke out of turn, most likely to say that it is closing
            link.close()
            return None
        if repeatable or self._is_dependable(link):
            return link
        # Not put back: an app that serves one connection at a time would never get to the new one.
        if self._keeps_alive or self._hasty:
            link.close()
        else:
            link.loop.call_later(self._moment, self._end_probation, link)
        return None

    def release(self, link: AppConnection) -> None:
        """Take back a connection whose request and response have both ended."""
        spoiled = link.ended or link.buffer or link.unsent or link.congested
        if spoiled or self._closed or len(self._idle) >= MAX_IDLE_LINKS:
            link.close()
            return
        if link.answers:
            self._keeps_alive = True
        if link.paused:
            link.resume()
        link.answers += 1
        link.idle_since = monotonic()
        link.on_closed = self._discard
        self._idle.append(link)
        if self._expiry is None:
            self._expiry = link.loop.call_later(self._idle_life, self._expire)

    def close(self) -> None:
        """Close the idle connections and keep no more. Those in use are left to finish."""
        self._closed = True
        if self._expiry:
            self._expiry.cancel()
        while self._idle:
            self._idle.pop().close()

    def _is_dependable(self, link: AppConnection) -> bool:
        return (
            self._keeps_alive
            and not self._hasty
            and monotonic() - link.idle_since < self._moment
            and not link.transport.is_closing()
            and not link.poll(select.POLLIN)
        )

    def _end_probation(self, link: AppConnection) -> None:
        """How an app that gets nothing but POSTs shows that it keeps connections open."""
        if not link.ended:
            self._keeps_alive = True
        link.close()

    def _discard(self, link: AppConnection) -> None:
        if monotonic() - link.idle_since < 1.5 * self._moment:
            self._hasty = True
        self._idle.remove(link)
        link.close()

    def _expire(self) -> None:
        self._expiry = None
        while self._idle:
            oldest = self._idle[0]
            life_left = oldest.idle_since + self._idle_life - monotonic()
            if life_left > 0:
                self._expiry = oldest.loop.call_later(life_left, self._expire)
                return
            self._idle.pop(0).close()


_LINGER = 0.5
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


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
    link, linger = await upstream.connect(), False
    try:
        link.write(request)
        response = await read_response(link)
        body = b"" if head_only else await _read(response_body(response, method.encode()), link)
        linger = head_only
    except ProtocolError as error:
        raise UpstreamError(f"no valid answer from the app: {error}") from error
    finally:
        if linger:  # or the app would log a broken pipe for each probe
            link.write_eof()  # a server that takes one connection at a time is waiting for this
            link.closing = True
            link.loop.call_later(_LINGER, link.close)
        else:
            link.close()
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


async def _read(body: Body, link: AppConnection) -> bytes:
    kept = b""
    while data := await body.read(link):
        kept += data[: MAX_BODY - len(kept)]
    return kept
