"""The start line and header fields of a message.

httptools is given one head at a time, and never a body. Left to stream, it has no size limit,
runs on into pipelined requests, skips the body of an upgrade and waits for one after HEAD.
"""

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser

from carlos.wire.channel import Channel
from carlos.wire.errors import ProtocolError

MAX_HEAD = 64 * 1024
_NO_OPTIONS: frozenset[bytes] = frozenset()
_KEEP_ALIVE = frozenset({b"keep-alive"})

Field = tuple[bytes, bytes, bytes]  # the name in lower case, the name as sent, the value


class Head:
    __slots__ = ("chunked", "fields", "http11", "keep_alive", "length", "options", "values")

    def __init__(
        self, raw: bytes, version: bytes, parser: type[HttpRequestParser | HttpResponseParser]
    ) -> None:
        self.fields: list[Field] = []
        self.values: dict[bytes, bytes] = {}  # by lower-case name; repeats are joined by commas
        try:
            parser(self).feed_data(raw)
        except HttpParserUpgrade:
            pass  # whether to switch protocols is the caller's decision
        except HttpParserError as error:
            raise ProtocolError(f"malformed headers: {error}") from None

        self.http11 = version == b"HTTP/1.1"
        if not self.http11 and version != b"HTTP/1.0":
            raise ProtocolError("only HTTP/1.0 and HTTP/1.1 are spoken here", 505)

        values = self.values
        self.options = options = _connection_options(values.get(b"connection"))
        self.keep_alive = b"close" not in options and (self.http11 or b"keep-alive" in options)

        length = values.get(b"content-length")
        self.length = None if length is None else int(length.lstrip(b"0") or b"0")
        coding = values.get(b"transfer-encoding")
        self.chunked = coding is not None
        if coding is not None and (coding.lower() != b"chunked" or length is not None):
            raise ProtocolError("the length of the body is ambiguous")

    def on_header(self, name: bytes, value: bytes) -> None:
        key = name.lower()
        value = value.rstrip()
        self.fields.append((key, name, value))
        values = self.values
        values[key] = values[key] + b", " + value if key in values else value

    def text_headers(self) -> dict[str, str]:
        return {key.decode(): value.decode("latin-1") for key, value in self.values.items()}


class Request(Head):
    __slots__ = ("method", "target")

    def __init__(self, raw: bytes) -> None:
        try:
            self.method, self.target, version = raw[: raw.index(b"\r\n")].split(b" ")
        except ValueError:
            raise ProtocolError("malformed request line") from None
        Head.__init__(self, raw, version, HttpRequestParser)
        if self.chunked and not self.http11:
            raise ProtocolError("HTTP/1.0 has no chunked bodies")

    @property
    def expects_continue(self) -> bool:
        return self.http11 and self.values.get(b"expect", b"").lower() == b"100-continue"


class Response(Head):
    __slots__ = ("interim", "status", "status_text")

    def __init__(self, raw: bytes) -> None:
        version, _, self.status_text = raw[: raw.index(b"\r\n")].partition(b" ")
        Head.__init__(self, raw, version, HttpResponseParser)
        self.status = int(self.status_text[:3])
        if self.status < 100:
            raise ProtocolError(f"{self.status} is not a status")
        self.interim = self.status < 200 and self.status != 101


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


def parse_trailers(lines: bytes) -> list[Field]:
    return Response(b"HTTP/1.1 200 OK\r\n" + lines).fields


def _take_head(
    channel: Channel, limit: int, parser: type[HttpRequestParser | HttpResponseParser]
) -> bytes:
    buffer = channel.buffer.lstrip(b"\r\n")  # some peers end a body with a spare line break
    end = buffer.find(b"\r\n\r\n", 0, limit) + 4
    if end >= 4:
        channel.buffer = buffer[end:]
        return buffer[:end]
    channel.buffer = buffer
    if len(buffer) >= limit:
        raise ProtocolError(f"the headers are longer than {limit} bytes", 431)
    # What is not HTTP at all, such as a TLS greeting, should not have to wait for a timeout.
    try:
        parser(None).feed_data(buffer[:1024])
    except (HttpParserError, HttpParserUpgrade) as error:
        raise ProtocolError(f"malformed headers: {error}") from None
    return b""


def _connection_options(value: bytes | None) -> frozenset[bytes]:
    if value is None:
        return _NO_OPTIONS
    if value == b"keep-alive":
        return _KEEP_ALIVE
    return frozenset(option.strip() for option in value.lower().split(b","))
