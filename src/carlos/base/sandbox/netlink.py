"""Sets up and reads a network namespace, with the messages that `ip` and `ss` would send."""

import os
import socket
import struct
from collections.abc import Iterator

MAIN, LOCAL = 254, 255  # routing tables
_HEADER = struct.Struct("IHHII")
_NEW_LINK, _NEW_ADDRESS, _NEW_ROUTE, _NEW_NEIGHBOUR, _NEW_RULE, _DELETE_RULE = (
    16,
    20,
    24,
    28,
    32,
    33,
)
_ERROR, _DONE, _DIAGNOSE = 2, 3, 20
_REQUEST, _ACKNOWLEDGE, _CREATE, _DUMP = 1, 4, 0x600, 0x300
_UP, _ON_LINK, _PERMANENT, _LISTEN = 1, 4, 0x80, 10
_BOOT, _LINK_SCOPE, _UNICAST, _PROHIBIT = 3, 253, 1, 8
_SOCK_DIAG = 4


def send(*messages: bytes) -> None:
    """Carry out these changes in this thread's namespace. Raises OSError for the first failure."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        for message in messages:
            kernel.send(message)
            if code := -struct.unpack_from("i", kernel.recv(4096), _HEADER.size)[0]:
                raise OSError(code, os.strerror(code))


def pair(name: str, peer: str, peers_namespace: int, hardware: bytes, mtu: int) -> bytes:
    """Make two linked devices, of which one is in another namespace."""
    both = _field(1, hardware) + _number(4, mtu)
    other = _link(0) + _text(3, peer) + both + _number(28, peers_namespace)
    kind = _field(18, _text(1, "veth") + _field(2, _field(1, other)))
    return _message(_NEW_LINK, _link(0, _UP) + _text(3, name) + both + kind)


def up(device: int, mtu: int | None = None) -> bytes:
    return _message(_NEW_LINK, _link(device, _UP) + (_number(4, mtu) if mtu else b""), flags=0)


def address(device: int, own: str) -> bytes:
    head = struct.pack("BBBBI", socket.AF_INET, 32, 0, 0, device)
    return _message(_NEW_ADDRESS, head + _field(2, socket.inet_aton(own)))


def neighbour(device: int, at: str, hardware: bytes) -> bytes:
    head = struct.pack("B3xiHBB", socket.AF_INET, device, _PERMANENT, 0, 0)
    return _message(_NEW_NEIGHBOUR, head + _field(1, socket.inet_aton(at)) + _field(2, hardware))


def route(to: str, device: int) -> bytes:
    return _route(to, MAIN, _LINK_SCOPE, _UNICAST, 0, _number(4, device))


def default_route(table: int, device: int, through: str, own: str) -> bytes:
    way = _number(4, device) + _field(5, socket.inet_aton(through))
    return _route("0.0.0.0/0", table, 0, _UNICAST, _ON_LINK, way + _field(7, socket.inet_aton(own)))


def closed_route(to: str) -> bytes:
    return _route(to, MAIN, 0, _PROHIBIT, 0, b"")


def rule(
    rank: int,
    table: int | None,
    to: str = "0.0.0.0/0",
    ports: "tuple[int, int] | None" = None,
    coming_from: str = "",
) -> bytes:
    """Have matching packets routed by a table, or refused if there is none. Low ranks go first."""
    network, length = _network(to)
    action = _UNICAST if table else _PROHIBIT
    body = struct.pack("4BB2xBI", socket.AF_INET, length, 0, 0, table or 0, action, 0)
    body += _number(6, rank) + network + (_text(3, coming_from) if coming_from else b"")
    body += _field(24, struct.pack("HH", *ports)) if ports else b""
    return _message(_NEW_RULE, body, flags=0x400)  # a repeat is no error


def without_first_rule() -> bytes:
    """Remove the rule by which a namespace's own addresses come before all else."""
    head = struct.pack("4BB2xBI", socket.AF_INET, 0, 0, 0, LOCAL, _UNICAST, 0)
    return _message(_DELETE_RULE, head + _number(6, 0), flags=0)


def for_listeners() -> socket.socket:
    """A socket with which `listeners` reads this thread's namespace, even from outside it."""
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG)


def listeners(kernel: socket.socket) -> Iterator[tuple[str, int]]:
    """The address and port of each TCP listener. /proc/net would walk every connection too."""
    for family, size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
        question = struct.pack("BBxxI48x", family, socket.IPPROTO_TCP, 1 << _LISTEN)
        kernel.send(_message(_DIAGNOSE, question, flags=_DUMP))
        for answer in _answers(kernel):
            yield socket.inet_ntop(family, answer[8 : 8 + size]), answer[4] << 8 | answer[5]


def _answers(kernel: socket.socket) -> Iterator[bytes]:
    while True:
        received = kernel.recv(65536)
        while received:
            size, kind, *_ = _HEADER.unpack_from(received)
            if kind in (_DONE, _ERROR):
                return
            yield received[_HEADER.size : size]
            received = received[size + -size % 4 :]


def _route(to: str, table: int, scope: int, kind: int, flags: int, fields: bytes) -> bytes:
    network, length = _network(to)
    head = struct.pack("8BI", socket.AF_INET, length, 0, 0, table, _BOOT, scope, kind, flags)
    return _message(_NEW_ROUTE, head + network + fields)


def _network(text: str) -> tuple[bytes, int]:
    first, _, length = text.partition("/")
    return _field(1, socket.inet_aton(first)), int(length or 32)


def _link(device: int, flags: int = 0) -> bytes:
    return struct.pack("4xiII", device, flags, flags)


def _message(kind: int, body: bytes, flags: int = _CREATE) -> bytes:
    flags |= _REQUEST | _ACKNOWLEDGE * (flags != _DUMP)
    return _HEADER.pack(_HEADER.size + len(body), kind, flags, 0, 0) + body


def _field(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _number(kind: int, value: int) -> bytes:
    return _field(kind, struct.pack("I", value))


def _text(kind: int, value: str) -> bytes:
    return _field(kind, value.encode() + b"\0")
