"""Where a message's body ends: after a length, after its last chunk, or with the connection."""

import re
from abc import ABC, abstractmethod

from carlos.wire.channel import Channel
from carlos.wire.errors import ProtocolError
from carlos.wire.head import MAX_HEAD, Request, Response, parse_trailers

_SIZE_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;[\t -~\x80-\xff]*)?")
_MAX_SIZE_LINE = 4096


class Body(ABC):
    done = False
    trailers = b""

    @abstractmethod
    def take(self, channel: Channel) -> bytes:
        """Consume as much of the body as has arrived, which may be nothing."""

    async def read(self, channel: Channel) -> bytes:
        """The next piece of the body; empty only once it is done."""
        while not (data := self.take(channel)) and not self.done:
            if channel.ended:
                raise ProtocolError("the connection closed in the middle of a body")
            await channel.more()
        return data


class Sized(Body):
    def __init__(self, length: int) -> None:
        self._left = length
        self.done = not length

    def take(self, channel: Channel) -> bytes:
        data, left = channel.buffer, self._left
        if len(data) > left:
            data, channel.buffer = data[:left], data[left:]
        else:
            channel.buffer = b""
        self._left = left = left - len(data)
        self.done = not left
        return data


class UntilClose(Body):
    def take(self, channel: Channel) -> bytes:
        data, channel.buffer = channel.buffer, b""
        self.done = channel.ended
        return data


class Chunked(Body):
    """Decodes strictly. A proxy encodes afresh, so the next hop cannot read it differently."""

    def __init__(self) -> None:
        self._left = 0  # of the current chunk's data
        self._expect = self._size_line

    def take(self, channel: Channel) -> bytes:
        buffer, at, pieces = channel.buffer, 0, []
        while at < len(buffer) and not self.done:
            if self._left:
                pieces.append(piece := buffer[at : at + self._left])
                self._left -= len(piece)
                at += len(piece)
            elif used := self._expect(buffer, at):
                at += used
            else:
                break
        channel.buffer = buffer[at:]
        return b"".join(pieces)

    # Each step returns how many bytes it used: none if its part has not all arrived.

    def _size_line(self, buffer: bytes, at: int) -> int:
        end = buffer.find(b"\n", at, at + _MAX_SIZE_LINE) + 1
        if not end and len(buffer) - at < _MAX_SIZE_LINE:
            return 0
        line = _SIZE_LINE.fullmatch(buffer, at, end - 2) if end else None
        if line is None or not buffer.startswith(b"\r\n", end - 2):
            raise ProtocolError("malformed chunk size")
        self._left = int(line[1], 16)
        self._expect = self._chunk_end if self._left else self._trailer_lines
        return end - at

    def _chunk_end(self, buffer: bytes, at: int) -> int:
        if len(buffer) - at < 2:
            return 0
        if not buffer.startswith(b"\r\n", at):
            raise ProtocolError("a chunk is longer than its size")
        self._expect = self._size_line
        return 2

    def _trailer_lines(self, buffer: bytes, at: int) -> int:
        if buffer.startswith(b"\r\n", at):
            self.done = True
            return 2
        end = buffer.find(b"\r\n\r\n", at, at + MAX_HEAD) + 4
        if end < 4:
            if len(buffer) - at >= MAX_HEAD:
                raise ProtocolError(f"the trailers are longer than {MAX_HEAD} bytes", 431)
            return 0
        self.trailers = parse_trailers(buffer[at:end])
        self.done = True
        return end - at


NO_BODY = Sized(0)


def request_body(request: Request) -> Body:
    if request.chunked:
        return Chunked()
    return Sized(request.length) if request.length else NO_BODY


def response_body(response: Response, method: bytes) -> Body:
    if method == b"HEAD" or response.status in (204, 304):
        return NO_BODY
    if response.length is not None:
        return Sized(response.length)
    return Chunked() if response.chunked else UntilClose()


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def next_chunk(data: bytes, body: Body) -> bytes:
    """A piece of a body in chunked form, with the ending if it was the last."""
    return b"%b0\r\n%b\r\n" % (chunk(data), body.trailers) if body.done else chunk(data)
