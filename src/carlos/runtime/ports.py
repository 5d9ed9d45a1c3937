"""A free port for each `web:` line."""

import random
import socket
from contextlib import suppress

from carlos.base.process.interface import StartFailed

# Below the kernel's own choices, so that no outgoing connection takes one before the app does.
_RANGE = range(20000, 32000)
_TRIES = 200


class Ports:
    def __init__(self) -> None:
        self._lent: set[int | None] = set()

    def borrow(self) -> int:
        for port in random.sample(_RANGE, _TRIES):
            if port not in self._lent and _is_free(port):
                self._lent.add(port)
                return port
        raise StartFailed(f"no port is free from {_RANGE.start} to {_RANGE.stop - 1}")

    def give_back(self, port: int | None) -> None:
        self._lent.discard(port)


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.socket() as sock:
        sock.bind(("127.0.0.1", port))
        return True
    return False
