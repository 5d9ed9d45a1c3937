"""Makes apps' network namespaces, and sockets inside them for the box.

Only a process in the user namespace that owns them may, and the box, which has threads, cannot
enter one. Its standard input is its socket to the box. Each order names a function below, and comes
with descriptors. Each answer is what went wrong, if anything, and the descriptors that were made.

An app's namespace is linked to its account's *gateway*, a namespace in which slirp4netns has its
device. The gateway's routes decide what is reached. The app's own repeat them only for a prompt
error, because a template's child has had every capability in its own namespace.
"""

import fcntl
import marshal
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from . import mounts, netlink
from .kernel import NEW_NETWORK, NEW_USERS, call

LONGEST_MESSAGE = 64 * 1024
MOST_SOCKETS = 128
ADDRESSES = "198.19.0.0/16"  # set aside for benchmarks, so that no real network has them
NUMBERS = range(256, 65535)  # the last two bytes of an app's address
TAP, MTU = "tap0", 65520
_SLIRP, _GATEWAY = "198.19.0.2", "198.19.0.4"
_LOOPBACK = "127.0.0.0/8"
_HARDWARE = b"\x02carlo"  # of both ends of every link
_OUT = 100  # the table that leads out, whatever is closed
_SET_DEVICE, _SET_PERSISTENT, _BARE_TAP = 0x400454CA, 0x400454CB, 0x1002

Allowed = Sequence[tuple[str, int]]  # networks, each with a port or 0


def main() -> None:
    """An argument is the descriptor of the user namespace of a helper that has died."""
    orders = socket.socket(fileno=0)
    if sys.argv[2:]:
        call("setns", int(sys.argv[2]), NEW_USERS)
    else:
        _answer(orders, _begin)
    with suppress(ConnectionError):  # the box has died before it read an answer
        _serve(orders)


def _serve(orders: socket.socket) -> None:
    while True:
        message, given, _, _ = socket.recv_fds(orders, LONGEST_MESSAGE, 2)
        if not message:
            return
        name, *arguments = marshal.loads(message)
        # A thread has a network namespace of its own, and lets go of it as it ends.
        work = threading.Thread(target=_answer, args=(orders, _ORDERS[name], *arguments, *given))
        work.start()
        work.join()
        for descriptor in given:
            os.close(descriptor)


def _answer(orders: socket.socket, work: Callable[..., list[int]], *arguments: object) -> None:
    made, problem = [], None
    try:
        made = work(*arguments)
    except OSError as error:
        reason = error.strerror or str(error)  # that of a missing device has no number
        problem = f"{error.filename}: {reason}" if error.filename else reason
    with suppress(ConnectionError):
        socket.send_fds(orders, [marshal.dumps(problem)], made)
    for descriptor in made:
        os.close(descriptor)


def _begin() -> list[int]:
    """Make the user namespace, and try all else once, as a machine may refuse any part."""
    mounts.take_own_users()
    [trial] = gateway([], [])
    for descriptor in (*network(NUMBERS[0], [], [], None, trial), trial):
        os.close(descriptor)
    call("unshare", NEW_NETWORK)
    return [os.open("/proc/self/ns/user", os.O_RDONLY)]


def gateway(allowed: Allowed, closed: Sequence[str]) -> list[int]:
    call("unshare", NEW_NETWORK)
    _set_common()
    with open("/dev/net/tun", "r+b", 0) as tap:
        fcntl.ioctl(tap, _SET_DEVICE, struct.pack("16sH22x", TAP.encode(), _BARE_TAP))
        fcntl.ioctl(tap, _SET_PERSISTENT, 1)
    _set("ipv4", ip_forward=1)
    _set("ipv4/conf/default", rp_filter=1)  # so that no app sends as another
    _set(f"ipv4/conf/{TAP}", rp_filter=0, proxy_arp=1)
    # While slirp4netns starts, packets wait for it.
    _set(f"ipv4/neigh/{TAP}", proxy_delay=0, retrans_time_ms=10, mcast_solicit=500)
    device = socket.if_nametoindex(TAP)
    netlink.send(
        netlink.address(device, _GATEWAY),
        netlink.up(device, MTU),
        *_routes(device, _SLIRP, _GATEWAY, closed),
        *(netlink.rule(1, netlink.MAIN, coming_from=name) for name in (TAP, "lo")),
        netlink.rule(2, None, ADDRESSES),
        *(netlink.rule(3, _OUT, to, (port, port) if port else None) for to, port in allowed),
    )
    return [_here()]


def network(
    number: int,
    allowed: Allowed,
    closed: Sequence[str],
    picked: "tuple[int, int] | None",
    its_gateway: int,
    adopted: "int | None" = None,
) -> list[int]:
    """Link a namespace to its gateway. Returns it, and a socket that lists its listeners.

    What is allowed on loopback is the box's, but for kept ports and the range that is `picked`.
    """
    own, name = f"198.19.{number >> 8}.{number & 255}", f"app{number}"
    if adopted is None:
        call("unshare", NEW_NETWORK)
    else:
        call("setns", adopted, NEW_NETWORK)
    _set_common()
    _set("ipv4/conf/all", accept_local=1)  # for answers from the box's 127.0.0.1
    _set("ipv4", ip_unprivileged_port_start=0)
    if picked:
        _set("ipv4", ip_local_port_range=f"{picked[0]} {picked[1]}", tcp_max_tw_buckets=1024)
    with open(_here(), "rb", 0) as namespace:
        call("setns", its_gateway, NEW_NETWORK)
        netlink.send(netlink.pair(name, "eth0", namespace.fileno(), _HARDWARE, MTU))
        device = socket.if_nametoindex(name)
        netlink.send(netlink.route(own, device), netlink.neighbour(device, own, _HARDWARE))
        call("setns", namespace.fileno(), NEW_NETWORK)
    device = socket.if_nametoindex("eth0")
    netlink.send(
        netlink.up(socket.if_nametoindex("lo")),
        netlink.address(device, own),
        netlink.up(device),
        netlink.neighbour(device, _GATEWAY, _HARDWARE),
        *_routes(device, _GATEWAY, own, closed),
        netlink.rule(1, netlink.LOCAL, own),
        *(netlink.rule(2, _OUT, to, (port, port)) for to, port in allowed if port),
        *([netlink.rule(3, netlink.LOCAL, _LOOPBACK, picked)] if picked else []),
        *(netlink.rule(4, _OUT, to) for to, port in allowed if not port),
        netlink.rule(5, netlink.LOCAL),
        netlink.without_first_rule(),
    )
    return [_here(), netlink.for_listeners().detach()]


def keep_port(port: int, namespace: int) -> list[int]:
    """Have this port on loopback lead to the app's own listener, and never to the box's."""
    call("setns", namespace, NEW_NETWORK)
    netlink.send(netlink.rule(1, netlink.LOCAL, _LOOPBACK, (port, port)))
    return []


def sockets(family: int, how_many: int, namespace: int) -> list[int]:
    call("setns", namespace, NEW_NETWORK)
    kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    return [call("socket", family, kind, 0) for _ in range(how_many)]


def _routes(device: int, through: str, own: str, closed: Sequence[str]) -> list[bytes]:
    ways_out = [netlink.default_route(one, device, through, own) for one in (netlink.MAIN, _OUT)]
    return [*ways_out, *map(netlink.closed_route, (ADDRESSES, *closed))]


def _here() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _set_common() -> None:
    """A new namespace begins with the machine's settings, so these undo what may be there."""
    _set("ipv4/conf/all", route_localnet=1, rp_filter=0, proxy_arp=0)
    _set("ipv4/conf/default", rp_filter=0)
    with suppress(FileNotFoundError):  # the kernel has no IPv6
        _set("ipv6/conf/default", disable_ipv6=1)


def _set(directory: str, **settings: object) -> None:
    for name, value in settings.items():
        mounts.write(f"/proc/sys/net/{directory}/{name}", str(value))


_ORDERS: dict[str, Callable[..., list[int]]] = {
    order.__name__: order for order in (gateway, network, keep_port, sockets)
}
