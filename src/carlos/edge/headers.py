"""Finds a request's host and origin, and decides which header fields cross the edge.

Framing, Host and the forwarding headers are always dropped and written afresh, so that neither a
second spelling nor a mention in `Connection` can change what the next hop sees.
"""

import re
from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address

from carlos.base.http.messages import THIS_HOP_ONLY, ProtocolError, Request, Response

Networks = Sequence[IPv4Network | IPv6Network]

_AUTHORITY = re.compile(rb"([\w.-]{1,254}|\[[0-9A-Fa-f:.]{2,45}\])(?::\d{0,5})?")
_ABSOLUTE_TARGET = re.compile(rb"https?://([^/?#]*)(.*)", re.IGNORECASE)
CHUNKED = b"Transfer-Encoding: chunked\r\n"
CLOSE = b"Connection: close\r\n"
KEEP_ALIVE = b"Connection: keep-alive\r\n"
WEBSOCKET = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
_WRITTEN_AFRESH = frozenset(
    {*THIS_HOP_ONLY, b"host", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto"}
)
_FROM_PROXIES = (b"x-forwarded-", b"forwarded")
_TICK_PREFIX = b"x-carlos-schedule"


class Origin:
    """One connection's peer. It remembers the last Host, which seldom changes."""

    def __init__(self, peer: str | None, trusted_proxies: Networks) -> None:
        """A `peer` of None is the box's own proxy, which adds no address to the chain."""
        self.trusted, self._address = True, b""
        if peer is not None:
            address = ip_address(peer.partition("%")[0])
            if isinstance(address, IPv6Address) and address.ipv4_mapped:
                address = address.ipv4_mapped
            self.trusted = any(address in network for network in trusted_proxies)
            self._address = str(address).encode()
        self._authority: bytes | None = None
        self._host = ""
        self._lines = b""

    def route(self, request: Request) -> str:
        """The host to route by. An absolute target is reduced to its path on the way."""
        authority = request.values.get(b"host", b"")
        if authority != self._authority:
            self._host = _host_of(authority)
            self._authority = authority
            self._lines = _lines(authority, self._address, b"http", authority)
        if request.target[:1] != b"/":
            request.target = _origin_form(request, self._host)
        return self._host

    def header_lines(self, request: Request) -> bytes:
        """Host and X-Forwarded-For, -Proto and -Host, for the request that was just routed."""
        if not self.trusted:
            return self._lines
        values = request.values
        return _lines(
            values[b"host"],
            b", ".join(filter(None, (values.get(b"x-forwarded-for"), self._address))),
            values.get(b"x-forwarded-proto") or b"http",
            values.get(b"x-forwarded-host") or values[b"host"],
        )


def _lines(host: bytes, forwarded_for: bytes, proto: bytes, forwarded_host: bytes) -> bytes:
    return (
        b"Host: %b\r\nX-Forwarded-For: %b\r\nX-Forwarded-Proto: %b\r\nX-Forwarded-Host: %b\r\n"
        % (host, forwarded_for, proto, forwarded_host)
    )


def _host_of(authority: bytes) -> str:
    match = _AUTHORITY.fullmatch(authority)  # two Host headers were joined by a comma, and fail
    if match is None:
        raise ProtocolError("a request needs exactly one valid Host header")
    return match[1].decode().lower().removesuffix(".")


def _origin_form(request: Request, host: str) -> bytes:
    if request.target == b"*" and request.method == b"OPTIONS":
        return b"*"
    match = _ABSOLUTE_TARGET.fullmatch(request.target)
    if match is None:
        raise ProtocolError("the request's target is not a path")
    if _host_of(match[1]) != host:
        raise ProtocolError("the request's target and its Host header disagree")
    return match[2] if match[2].startswith(b"/") else b"/" + match[2]


def wants_websocket(request: Request) -> bool:
    """Whether this is a WebSocket handshake.

    No other upgrade is passed on, because requests inside h2c would reach the app unexamined.
    """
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
