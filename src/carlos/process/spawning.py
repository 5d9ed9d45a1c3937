"""The box's end of a spawner (see `sandbox/spawner.py`)."""

import marshal
import os
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from carlos import sandbox
from carlos.process.family import until_readable
from carlos.sandbox.spawner import Order

_CREDENTIALS = struct.Struct("iII")
_MAIN = "import sys; sys.path.append(sys.argv[1]); import carlos.sandbox.spawner as s; s.main()"

Stdio = tuple[int, int, int]


class Spawner:
    is_trusted = True

    def __init__(self, orders: socket.socket) -> None:
        self._orders = orders
        self.children = 0  # those that have yet to be stopped

    def spawn(self, order: Order, stdio: Stdio) -> socket.socket:
        """Returns at once, with the socket to give to `pid_from`."""
        ours, theirs = socket.socketpair()
        try:
            with theirs, os.fdopen(os.memfd_create("order"), "wb", buffering=0) as written:
                ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
                written.write(marshal.dumps({**order}))
                socket.send_fds(self._orders, [b"!"], [*stdio, written.fileno(), theirs.fileno()])
        except BaseException as error:
            # With its template gone, this is a start with no fork, and a plain one follows.
            if self.is_trusted or not isinstance(error, ConnectionError | BlockingIOError):
                ours.close()
                raise
        self.children += 1
        return ours

    def reap(self, pid: int) -> None:
        self.children -= 1
        with suppress(OSError):
            if pid:
                self._orders.send(b"%d" % pid)

    def close(self) -> None:
        self._orders.close()


class PlainSpawner(Spawner):
    def __init__(self) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        super().__init__(ours)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-ISc", _MAIN, Path(sandbox.__file__).parents[2]],
                stdin=theirs.fileno(),
                cwd="/",
                start_new_session=True,
            )

    @property
    def has_died(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        super().close()
        self._process.wait()


async def pid_from(reply: socket.socket) -> int | None:
    """None if there was no fork."""
    await until_readable(reply.fileno())
    message, notes, _, _ = reply.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
    return _CREDENTIALS.unpack(notes[0][2])[0] if message else None
