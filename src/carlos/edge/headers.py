"""Which header fields cross the edge, in each direction.

Framing, Host and the forwarding headers are always dropped and written afresh, so that neither a
second spelling nor a mention in `Connection` can change what the next hop sees.
"""

from collections.abc import Iterable

from carlos.edge.origin import Origin
from carlos.wire.head import Field, Request, Response

CHUNKED = b"Transfer-Encoding: chunked\r\n"
CLOSE = b"Connection: close\r\n"
KEEP_ALIVE = b"Connection: keep-alive\r\n"
WEBSOCKET = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"

_THIS_HOP_ONLY = frozenset(
    {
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
    }
)
_NOT_FROM_APPS = _THIS_HOP_ONLY | {b"x-carlos-version"}
_NOT_FROM_CLIENTS = _THIS_HOP_ONLY | {
    b"host",
    b"x-forwarded-for",
    b"x-forwarded-host",
    b"x-forwarded-proto",
}
_TICK_PREFIX = b"x-carlos-schedule"
_PROXY_PREFIX = b"x-forwarded-"


def wants_websocket(request: Request) -> bool:
    """No other upgrade is passed on: inside h2c, requests would reach the app unexamined."""
    return (
        b"upgrade" in request.options
        and request.values.get(b"upgrade", b"").lower() == b"websocket"
        and request.method == b"GET"
        and request.http11
        and not (request.length or request.chunked)
    )


def request_head(request: Request, origin: Origin, websocket: bool) -> bytes:
    # An HTTP/1.0 client cannot be sent the 100 Continue that its Expect would bring.
    dropped = request.options if request.http11 else request.options | {b"expect"}
    if websocket:
        framing = WEBSOCKET
    elif request.length is not None:
        framing = b"Content-Length: %d\r\n" % request.length
    else:
        framing = CHUNKED if request.chunked else b""
    return b"%b %b HTTP/1.1\r\n%b%b%b\r\n" % (
        request.method,
        request.target,
        origin.header_lines(request),
        client_lines(request.fields, dropped, origin.trusted),
        framing,
    )


def response_head(response: Response, version: bytes, own_lines: bytes) -> bytes:
    if response.length is not None and response.status >= 200 and response.status != 204:
        own_lines += b"Content-Length: %d\r\n" % response.length
    return b"HTTP/1.1 %b\r\n%bX-Carlos-Version: %b\r\n%b\r\n" % (
        response.status_text,
        app_lines(response.fields, response.options),
        version,
        own_lines,
    )


def client_lines(
    fields: Iterable[Field], dropped: frozenset[bytes] = frozenset(), trusted: bool = False
) -> bytes:
    lines: list[bytes] = []
    for key, name, value in fields:
        folded = key.replace(b"_", b"-")  # WSGI and CGI cannot tell the two apart
        if folded in _NOT_FROM_CLIENTS or key in dropped or folded.startswith(_TICK_PREFIX):
            continue
        # A proxy vouches for the usual spelling only; it passes any other through unread.
        vouched_for = trusted and folded == key
        if not vouched_for and (folded.startswith(_PROXY_PREFIX) or folded == b"forwarded"):
            continue
        lines += (name, b": ", value, b"\r\n")
    return b"".join(lines)


def app_lines(fields: Iterable[Field], dropped: frozenset[bytes] = frozenset()) -> bytes:
    lines: list[bytes] = []
    for key, name, value in fields:
        if key not in _NOT_FROM_APPS and key not in dropped:
            lines += (name, b": ", value, b"\r\n")
    return b"".join(lines)
