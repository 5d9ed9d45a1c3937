"""A visitor's connection: what it is doing, and the ways in which it can end."""

import asyncio
import select
from collections.abc import Callable
from email.utils import formatdate
from math import inf
from time import monotonic, time_ns
from typing import Any

from carlos.base.http.channel import Channel
from carlos.base.http.messages import Reply, Request, take_request
from carlos.edge import tcp
from carlos.edge.limits import EdgeLimits
from carlos.model.lifecycle import UNCOUNTED

_LEFT = b"499"  # as nginx logs a visitor who left before any answer
_SMALL = 16 * 1024  # anything larger is written at once, so that back-pressure applies at once


class Batch:
    """Sends the small messages of one turn of the loop together, at the start of the next.

    This takes as many system calls as sending each at once. But making them together, and not
    between stretches of Python, keeps the processor's caches warm, so a busy edge is faster.
    """

    def __init__(self) -> None:
        self._channels: list[Channel] = []

    def write(self, channel: Channel, data: bytes) -> None:
        if len(data) > _SMALL:
            channel.write(data)
            return
        if not self._channels:
            channel.loop.call_soon(self._flush)
        self._channels.append(channel)
        channel.unsent += data

    def _flush(self) -> None:
        channels, self._channels = self._channels, []
        for channel in channels:
            channel.flush()


class Client(Channel):
    task: asyncio.Task[None]  # serves its requests; cancelling it ends the current one

    def __init__(
        self, limits: EdgeLimits, batch: Batch, on_connect: Callable[["Client"], None]
    ) -> None:
        super().__init__()
        self.limits = limits
        self.batch = batch
        self._on_connect = on_connect

        self.request: Request | None = None  # the one being served
        self.host = ""  # that request's, until it has been logged
        self.began = 0.0
        self.status = _LEFT
        self.mark = UNCOUNTED
        self.uploading = False  # its body is held up by nobody but the client
        self.responding = False  # its final response has begun
        self.unsized = False  # that response has no length
        self.unframed = False  # it ends with the connection
        self.half_closed = False  # the client had stopped sending before that response began
        self.last_request = False
        self.held: asyncio.Event | None = None  # its next request waits for this

        self.deadline = inf  # for whatever is awaited outside a request
        self.lost = False
        self._probed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._on_connect(self)

    def eof_received(self) -> bool:
        return super().eof_received() and not self.closing

    def connection_lost(self, exc: Exception | None) -> None:
        self.closing = self.lost = True
        self.task.cancel()
        super().connection_lost(exc)

    async def next_request(self) -> Request | None:
        """Wait for the next request's head. Returns None when there will be no more."""
        limits, begun = self.limits, False
        timeout = limits.idle_timeout if self.request else limits.head_timeout
        self.request = None
        self.responding = self.unsized = self.unframed = False
        if self.congested:
            await self.drain()
        self.deadline = monotonic() + timeout
        while self.held or not (self.buffer and (request := take_request(self, limits.head_bytes))):
            if self.held:
                await self.held.wait()
                continue
            if self.ended or (self.last_request and not self.buffer):
                return None
            if self.buffer and not begun:
                begun = True
                self.deadline = monotonic() + limits.head_timeout
            await self.more()
        self.deadline = inf
        self.request, self.began, self.status, self.mark = request, monotonic(), _LEFT, UNCOUNTED
        return request

    def is_stream(self, now: float) -> bool:
        """Whether its response may never end."""
        is_long = self.unsized and now - self.began > self.limits.stream_after
        return self.responding and (is_long or self.status == b"101")

    def log_line(self) -> bytes:
        """The request that has just ended, as the request log has it."""
        request = self.request
        assert request is not None
        return b"%d %d %b %b %.20b %.200b %.200b\n" % (
            time_ns() // 1_000_000,
            (monotonic() - self.began) * 1e6,
            self.status,
            self.mark,
            request.method,
            request.target.partition(b"?")[0],  # the query may hold a secret
            request.values.get(b"user-agent", b""),
        )

    def write_head(self, data: bytes) -> None:
        if self._probed:
            self._probed, data = False, data[1:]
        self.batch.write(self, data)

    def respond(self, data: bytes) -> None:
        """Begin the final response."""
        self.responding, self.status = True, data[9:12]
        self.half_closed = self.ended or (self.paused and bool(self.poll(select.POLLRDHUP)))
        self.write_head(data)

    def probe(self) -> None:
        """Find out whether a client that has stopped sending is still listening.

        A half-close and a close look the same until something is sent, which the latter answers
        with a reset. Every response begins with "HTTP/", so its first byte can go ahead.
        """
        if not self._probed:
            self._probed = True
            self.write(b"H")

    def refuse(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        """End with an error of our own or, if it is too late for that, with a visible break."""
        if self.closing:
            return
        if self.unframed:
            self.reset()
            return
        if not self.responding:
            headers = {"date": formatdate(usegmt=True)} | (headers or {})
            head_only = self.request is not None and self.request.method == b"HEAD"
            reply = Reply(status, headers, f"{message}\n".encode())
            self.respond(reply.encode(head_only=head_only))
        self.hang_up()

    def cut(self) -> None:
        self.refuse(503, "the app is restarting", {"retry-after": "1"})

    def hang_up(self) -> None:
        """Close, but go on discarding input: a reset could destroy what we have just sent."""
        if self.closing:
            return
        self._stop_serving()
        self.deadline = monotonic() + self.limits.linger_timeout
        if self.ended:
            self.transport.close()
        else:
            self.write_eof()
            self.resume()

    def reset(self) -> None:
        if not self.lost:
            self._stop_serving()
            tcp.reset(self)

    def _stop_serving(self) -> None:
        self.flush()
        self.closing = True
        self.uploading = False
        self.buffer = b""
        self.task.cancel()


class FencedClient(Client):
    """A connection to a box in a fleet.

    It sends nothing once the lease may have ended, because another box may own the instance by
    then.
    """

    def __init__(self, holds_lease: Callable[[], bool], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._holds_lease = holds_lease

    def flush(self) -> None:
        if not self._holds_lease():
            self.unsent = b""
            tcp.reset(self)
        super().flush()
