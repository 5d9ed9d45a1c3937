"""The box's listening sockets. Each comes from before a reload, from systemd, or is new."""

import os
import socket
from contextlib import ExitStack
from pathlib import Path

from carlos.model.addresses import Address
from carlos.model.errors import BadInput, CarlosError
from carlos.server.options import Options

EDGE, CONSOLE, LINK = "edge", "console", "link"

Sockets = dict[str, socket.socket]

_BACKLOG = 4096
_FIRST_OF_SYSTEMD = 3
_EVERY_HOST = ("0.0.0.0", "::")


def open_sockets(options: Options, stack: ExitStack, handed_over: dict[str, int]) -> Sockets:
    of_systemd = from_systemd(options)
    sockets = {name: socket.socket(fileno=number) for name, number in handed_over.items()}
    for name, (address, option) in _wanted(options).items():
        if name not in sockets and address in of_systemd:
            sockets[name] = socket.socket(fileno=os.dup(of_systemd[address]))
        sockets[name] = stack.enter_context(sockets.get(name) or _listen(address, option))
    return sockets


def from_systemd(options: Options) -> dict[Address, int]:
    """The descriptors of a socket unit, by the options' addresses. A reload leaves them open."""
    addresses = [address for address, _ in _wanted(options).values()]
    addresses += [options.tls.https, options.tls.http] if options.tls else []
    is_ours = os.environ.get("LISTEN_PID") == str(os.getpid())
    found: dict[Address, int] = {}
    for number in range(int(os.environ["LISTEN_FDS"]) if is_ours else 0):
        with socket.socket(fileno=os.dup(_FIRST_OF_SYSTEMD + number)) as sock:
            if sock.family == socket.AF_UNIX:
                raise BadInput("the socket unit has a unix socket", "a box listens on TCP ports")
            bound = bound_address(sock)
        address = next((one for one in addresses if one not in found and _names(one, bound)), None)
        if address is None:
            raise BadInput(
                f"the socket unit listens on {bound}, which no option names",
                "its ListenStream lines must match --listen and the like, one line for each",
            )
        found[address] = _FIRST_OF_SYSTEMD + number
    return found


def _wanted(options: Options) -> dict[str, tuple[Address, str]]:
    return {
        EDGE: (options.listen, "--listen"),
        CONSOLE: (options.console_listen, "--console-listen"),
        **({LINK: (options.fleet.listen, "--advertise")} if options.fleet else {}),
    }


def _names(address: Address, bound: Address) -> bool:
    if address.port != bound.port:
        return False
    if address.host in _EVERY_HOST:
        return bound.host in _EVERY_HOST
    try:
        return any(found[4][0] == bound.host for found in socket.getaddrinfo(*address))
    except socket.gaierror:
        return False


def _listen(address: Address, option: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise CarlosError(
            f"cannot listen on {address}: {reason}", f"pass a free HOST:PORT as {option}"
        ) from None


def listen_at(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)
    return socket.create_server(str(path), family=socket.AF_UNIX, backlog=_BACKLOG)


def bound_address(listener: socket.socket) -> Address:
    return Address(*listener.getsockname()[:2])
