"""One socket as a coroutine sees it: a bounded buffer to read from, and back-pressure on writes."""

import asyncio
import select
from contextlib import suppress
from typing import cast

READ_AHEAD = 64 * 1024


class Channel(asyncio.Protocol):
    """A connection whose reader consumes `buffer` in place, and awaits `more()`.

    It takes one reader and one writer at a time. Unlike asyncio's streams, it costs no copy and no
    coroutine when the bytes are already here.
    """

    transport: asyncio.Transport
    is_encrypted = False  # TLS has no half-close

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.buffer = b""
        self.unsent = b""  # put off by the writer; goes out at `flush()`, or before anything else
        self.received = 0
        self.written = 0
        self.closing = False  # we have finished: input is discarded, and so are writes
        self.ended = False  # nothing will be added to the buffer
        self.paused = False  # the buffer filled up, so the socket is not being read
        self.congested = False  # the peer is behind: writers should await `drain()`
        self._readable: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.is_encrypted = not self.transport.can_write_eof()

    def data_received(self, data: bytes) -> None:
        if self.closing:
            return
        self.received += len(data)
        self.buffer += data
        if len(self.buffer) > READ_AHEAD and not self.paused:
            self.paused = True
            self.transport.pause_reading()
        if (reader := self._readable) is not None and not reader.done():
            reader.set_result(None)

    def eof_received(self) -> bool:
        self.ended = True
        _wake(self._readable)
        return not self.is_encrypted  # the peer may still be listening

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended = True
        _wake(self._readable)
        self.resume_writing()

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        _wake(self._writable)

    def more(self) -> asyncio.Future[None]:
        """Wait until the buffer grows or the input ends. Check `ended` first."""
        if self.paused:
            self.resume()
        self._readable = readable = self.loop.create_future()
        return readable

    def resume(self) -> None:
        self.paused = False
        if not self.transport.is_closing():
            self.transport.resume_reading()

    async def read(self) -> bytes:
        """Read whatever arrives next, without framing. Empty at the end of the input."""
        if not self.buffer and not self.ended:
            await self.more()
        data, self.buffer = self.buffer, b""
        return data

    def write(self, data: bytes) -> None:
        """Send data now. On a lost connection this does nothing, and the reader deals with that."""
        self.unsent += data
        self.flush()

    def flush(self) -> None:
        data, self.unsent = self.unsent, b""
        if data and not self.closing and not self.transport.is_closing():
            self.written += len(data)
            self.transport.write(data)

    def write_eof(self) -> None:
        self.flush()
        if self.is_encrypted:
            self.transport.close()
        elif not self.transport.is_closing():
            with suppress(OSError):  # reset by the peer, which its reader is about to learn
                self.transport.write_eof()

    async def drain(self) -> None:
        if self.congested:
            self._writable = self.loop.create_future()
            await self._writable

    def fileno(self) -> int:
        """The socket's descriptor, or -1 once it has closed.

        Under TLS that can show a moment late.
        """
        sock = self.transport.get_extra_info("socket")
        return cast(int, sock.fileno()) if sock else -1

    def poll(self, events: int) -> int:
        """Ask the kernel for what the loop has not reported. Errors and hang-ups always count."""
        if self.fileno() < 0:
            return select.POLLHUP
        poller = select.poll()
        poller.register(self.fileno(), events)
        return sum(found for _, found in poller.poll(0))


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
