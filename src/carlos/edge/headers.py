"""Which header fields cross the edge, in each direction.

Framing, Host and the forwarding headers are always dropped and written afresh, so that neither a
second spelling nor a mention in `Connection` can change what the next hop sees.
"""

from carlos.edge.origin import Origin
from carlos.wire.head import THIS_HOP_ONLY, Request, Response

CHUNKED = b"Transfer-Encoding: chunked\r\n"
CLOSE = b"Connection: close\r\n"
KEEP_ALIVE = b"Connection: keep-alive\r\n"
WEBSOCKET = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"

_WRITTEN_AFRESH = frozenset(
    {*THIS_HOP_ONLY, b"host", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto"}
)
_FROM_PROXIES = (b"x-forwarded-", b"forwarded")
_TICK_PREFIX = b"x-carlos-schedule"


def wants_websocket(request: Request) -> bool:
    """No other upgrade is passed on: inside h2c, requests would reach the app unexamined."""
    return (
        request.values.get(b"upgrade", b"").lower() == b"websocket"
        and request.method == b"GET"
        and request.http11
        and not (request.length or request.chunked)
    )


def request_head(request: Request, origin: Origin, websocket: bool) -> bytes:
    lines = request.lines
    for key in request.values:
        if key not in _WRITTEN_AFRESH and _passes(key, request, origin):
            lines += b"%b: %b\r\n" % (key.title(), request.values[key])
    if request.options:
        lines = _without(request.options, lines)
    if websocket:
        lines += WEBSOCKET
    elif request.length is not None:
        lines += b"Content-Length: %d\r\n" % request.length
    elif request.chunked:
        lines += CHUNKED
    own_lines = origin.header_lines(request)
    return b"%b %b HTTP/1.1\r\n%b%b\r\n" % (request.method, request.target, own_lines, lines)


def response_head(response: Response, version: bytes, own_lines: bytes) -> bytes:
    if response.length is not None and response.status >= 200 and response.status != 204:
        own_lines += b"Content-Length: %d\r\n" % response.length
    if version := version or response.values.get(b"x-carlos-version", b""):
        own_lines = b"X-Carlos-Version: %b\r\n%b" % (version, own_lines)
    lines = _without(response.options, response.lines) if response.options else response.lines
    return b"HTTP/1.1 %b\r\n%b%b\r\n" % (response.status_text, lines, own_lines)


def _passes(key: bytes, request: Request, origin: Origin) -> bool:
    if key == b"user-agent":
        return True
    # A proxy vouches for the usual spelling only; it passes any other through unread.
    if b"_" in key or key.startswith(_TICK_PREFIX):
        return False
    if key.startswith(_FROM_PROXIES):
        return origin.trusted
    # An HTTP/1.0 client cannot be sent the 100 Continue that its Expect would bring.
    return request.http11 or key != b"expect"


def _without(names: frozenset[bytes], lines: bytes) -> bytes:
    kept = (
        line for line in lines.splitlines(True) if line[: line.index(b":")].lower() not in names
    )
    return b"".join(kept)
