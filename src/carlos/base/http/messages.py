"""Parses and frames HTTP/1.1 messages: heads, then bodies, then whole small messages.

httptools checks one head at a time, and is never given a body. Left to stream, it has no size
limit, runs on into pipelined requests, skips the body of an upgrade and waits for one after HEAD.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from http.client import responses

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser

from carlos.base.http.channel import Channel
from carlos.model.errors import CarlosError

MAX_HEAD = 64 * 1024
THIS_HOP_ONLY = (
    b"connection",
    b"content-length",
    b"http2-settings",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"transfer-encoding",
    b"upgrade",
)
_NO_OPTIONS: frozenset[bytes] = frozenset()
_AT_START, _AT_END = slice(8), slice(-8, None)  # where a start line has its version
_METHOD = re.compile(rb"\A(?!CONNECT |PRI \*)[A-Z_-]{1,32}(?= |\Z)")
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
_SIZE_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;[\t -~\x80-\xff]*)?")
_MAX_SIZE_LINE = 4096
MAX_BODY = 64 * 1024
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


class ProtocolError(Exception):
    """The peer sent a malformed or unfinished message. `status` is the answer due to a client."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class UpstreamError(CarlosError):
    """The app could not be reached, or did not answer in HTTP."""

    code = "upstream"
    http_status = 502


def _fields_named(*names: bytes) -> re.Pattern[bytes]:
    """A pattern for these header fields.

    A name may end in `*`, and `_` matches `-` because WSGI and CGI read them alike.
    """
    # With the first letter spelled out, the search passes over most names at a glance.
    spelled = (
        b"%c(?i:%b)" % (first, name[1:].replace(b"-", b"[-_]").replace(b"*", b"[^:]*"))
        for name in names
        for first in name[:1].upper() + name[:1]
    )
    return re.compile(rb"\r\n(%b):[ \t]*+([^\r]*+)" % b"|".join(spelled))


class Head:
    """The start line and header fields of a message.

    One search lifts out the few fields that concern a proxy, so the others cost no Python each.
    """

    __slots__ = ("chunked", "http11", "keep_alive", "length", "lines", "options", "values")
    _parser: type[HttpRequestParser | HttpResponseParser]
    _notable: re.Pattern[bytes]

    lines: bytes  # the ordinary fields, as they were sent
    options: frozenset[bytes]  # what `Connection` names, unless that is just keep-alive
    values: dict[bytes, bytes]  # the notable ones by lower-case name; repeats are joined by commas

    def _parse(self, raw: bytes, version_at: slice) -> bytes:
        """Check and split a head. Returns its start line."""
        try:
            self._parser(None).feed_data(raw)
        except HttpParserUpgrade:
            pass  # whether to switch protocols is the caller's decision
        except HttpParserError:
            _check_again(self._parser, raw)

        parts = self._notable.split(raw[:-2])
        start_line, _, self.lines = b"".join(parts[::3]).partition(b"\r\n")
        values: dict[bytes, bytes] = {}
        at = 1
        while at < len(parts):
            key, value = parts[at].lower(), parts[at + 1].rstrip()
            values[key] = values[key] + b", " + value if key in values else value
            at += 3
        self.values = values

        self.http11 = http11 = start_line[version_at] == b"HTTP/1.1"
        connection = values.get(b"connection")
        if connection is None:
            self.options, self.keep_alive = _NO_OPTIONS, http11
        elif connection == b"keep-alive":
            self.options, self.keep_alive = _NO_OPTIONS, True
        else:
            self.options = options = frozenset(map(bytes.strip, connection.lower().split(b",")))
            self.keep_alive = b"close" not in options and (http11 or b"keep-alive" in options)

        length = values.get(b"content-length")
        self.length = None if length is None else int(length.lstrip(b"0") or b"0")
        coding = values.get(b"transfer-encoding")
        self.chunked = coding is not None
        if coding is not None and (coding.lower() != b"chunked" or length is not None):
            raise ProtocolError("the length of the body is ambiguous")
        return start_line

    def text_headers(self) -> dict[str, str]:
        fields = dict(self.values)
        for line in self.lines.splitlines():
            name, _, value = line.partition(b":")
            key, value = name.lower(), value.strip()
            fields[key] = fields[key] + b", " + value if key in fields else value
        return {key.decode(): value.decode("latin-1") for key, value in fields.items()}


class Request(Head):
    __slots__ = ("method", "target")
    _parser = HttpRequestParser
    _notable = _fields_named(
        b"host",
        b"user-agent",
        *THIS_HOP_ONLY,
        b"expect",
        b"forwarded",
        b"x-forwarded-*",
        b"x-carlos-s*",
    )

    def __init__(self, raw: bytes) -> None:
        try:
            self.method, self.target, version = self._parse(raw, _AT_END).split(b" ")
        except ValueError:
            raise ProtocolError("malformed request line") from None
        if version != b"HTTP/1.1":
            _require_http10(version)
            if self.chunked:
                raise ProtocolError("HTTP/1.0 has no chunked bodies")

    @property
    def expects_continue(self) -> bool:
        return self.http11 and self.values.get(b"expect", b"").lower() == b"100-continue"


class Response(Head):
    __slots__ = ("interim", "status", "status_text")
    _parser = HttpResponseParser
    _notable = _fields_named(*THIS_HOP_ONLY, b"x-carlos-version")

    def __init__(self, raw: bytes) -> None:
        version, _, self.status_text = self._parse(raw, _AT_START).partition(b" ")
        if version != b"HTTP/1.1":
            _require_http10(version)
        self.status = status = int(self.status_text[:3])
        if status < 100:
            raise ProtocolError(f"{status} is not a status")
        self.interim = status < 200 and status != 101


def _require_http10(version: bytes) -> None:
    if version != b"HTTP/1.0":
        raise ProtocolError("only HTTP/1.0 and HTTP/1.1 are spoken here", 505)


def take_request(channel: Channel, limit: int = MAX_HEAD) -> Request | None:
    """Consume the next request's head, if all of it has arrived."""
    raw = _take_head(channel, limit, HttpRequestParser)
    return Request(raw) if raw else None


def take_response(channel: Channel) -> Response | None:
    """Consume the next response's head, interim or final, if all of it has arrived."""
    if channel.buffer and (raw := _take_head(channel, MAX_HEAD, HttpResponseParser)):
        return Response(raw)
    if channel.ended:
        raise ProtocolError("the connection closed before an answer")
    return None


async def read_response(channel: Channel) -> Response:
    """Consume the head of the final response, skipping any interim ones."""
    while True:
        response = take_response(channel)
        if response is None:
            await channel.more()
        elif response.status >= 200:
            return response


def parse_trailers(lines: bytes) -> bytes:
    """The ordinary fields of a trailer. Those that concern a proxy mean nothing after a body."""
    ordinary = Request(b"POST / HTTP/1.1\r\n" + lines).lines
    return Response(b"HTTP/1.1 200 OK\r\n%b\r\n" % ordinary).lines


def _take_head(
    channel: Channel, limit: int, parser: type[HttpRequestParser | HttpResponseParser]
) -> bytes:
    buffer = channel.buffer.lstrip(b"\r\n")  # some peers end a body with a spare line break
    end = buffer.find(b"\r\n\r\n") + 4
    if 4 <= end <= limit:
        channel.buffer = buffer[end:]
        return buffer[:end]
    channel.buffer = buffer
    if len(buffer) >= limit:
        raise ProtocolError(f"the headers are longer than {limit} bytes", 431)
    # What is not HTTP at all, such as a TLS greeting, should not have to wait for a timeout.
    try:
        parser(None).feed_data(buffer[:1024])
    except HttpParserUpgrade as error:
        raise ProtocolError(f"malformed headers: {error}") from None
    except HttpParserError:
        _check_again(parser, buffer[:1024])
    return b""


def _check_again(parser: type[HttpRequestParser | HttpResponseParser], raw: bytes) -> None:
    """Refuse a head that httptools refused, unless that was only for its method or target.

    It knows a fixed list of methods and only ASCII targets, where other proxies pass on any.
    """
    if parser is HttpRequestParser:
        line, end, fields = raw.partition(b"\r\n")
        raw = _NOT_ASCII.sub(b"x", _METHOD.sub(b"GET", line)) + end + fields
    try:
        parser(None).feed_data(raw)
    except HttpParserUpgrade:
        pass
    except HttpParserError as error:
        raise ProtocolError(f"malformed headers: {error}") from None


class Body(ABC):
    """Finds where a body ends: after a length, after its last chunk, or with the connection."""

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
    """A chunked body, decoded strictly.

    The proxy encodes it again, so the next hop cannot read it differently.
    """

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


@dataclass(frozen=True)
class Call:
    """A whole request that is small enough to hold in memory."""

    method: str
    target: str
    headers: dict[str, str]  # names are in lower case
    body: bytes


@dataclass(frozen=True)
class Reply:
    """A whole response that is small enough to hold in memory."""

    status: int
    headers: dict[str, str] = field(default_factory=dict)  # names are in lower case
    body: bytes = b""

    def encode(self, *, head_only: bool = False) -> bytes:
        """Encode this as a connection's last response. Its body is plain text by default."""
        headers = {"content-type": "text/plain; charset=utf-8"} if self.body else {}
        headers |= self.headers | {"connection": "close"}
        if self.status not in (204, 304):
            headers["content-length"] = str(len(self.body))
        lines = [f"HTTP/1.1 {self.status} {responses.get(self.status, '')}"]
        lines += [f"{name.title()}: {value}" for name, value in headers.items()]
        head = "\r\n".join([*lines, "", ""]).encode("latin-1")
        return head if head_only else head + self.body
