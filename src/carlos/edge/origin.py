"""Where a request comes from, and which host it is for."""

import re
from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address

from carlos.wire.errors import ProtocolError
from carlos.wire.head import Request

Networks = Sequence[IPv4Network | IPv6Network]

_AUTHORITY = re.compile(rb"([\w.-]{1,254}|\[[0-9A-Fa-f:.]{2,45}\])(?::\d{0,5})?")
_ABSOLUTE_TARGET = re.compile(rb"https?://([^/?#]*)(.*)", re.IGNORECASE)


class Origin:
    """One connection's peer. It remembers the last Host, which seldom changes."""

    def __init__(self, peer: str | None, trusted_proxies: Networks) -> None:
        """None is the box's own proxy, which adds no address to the chain."""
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
