"""The box's listening sockets."""

import socket
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from carlos.model.addresses import Address
from carlos.model.errors import CarlosError
from carlos.server.options import Options

_BACKLOG = 4096


class Sockets(NamedTuple):
    edge: socket.socket
    console: socket.socket
    link: socket.socket | None


def open_sockets(options: Options, stack: ExitStack) -> Sockets:
    return Sockets(
        stack.enter_context(_listen(options.listen, "--listen")),
        stack.enter_context(_listen(options.console_listen, "--console-listen")),
        stack.enter_context(_listen(options.fleet.listen, "--advertise"))
        if options.fleet
        else None,
    )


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
