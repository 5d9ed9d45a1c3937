"""Joins this terminal to that of a command on the box."""

import os
import signal
import sys
import threading
import time
from base64 import b64encode
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue

from carlos.cli.client import Client

_END_OF_INPUT = b"\x04"
_END_REPEATED_EVERY = 1
_PIECE = 32 * 1024


def settings() -> dict[str, object]:
    return {**_size(), "term": os.environ.get("TERM") or "xterm"}


@contextmanager
def joined(client: Client, path: str) -> Iterator[None]:
    """Send all keys, Ctrl-C too, and each new size to the terminal at an API path."""
    unsent: SimpleQueue[bytes] = SimpleQueue()  # an empty one sends only the size
    with ExitStack() as restoring:
        if sys.stdin.isatty() and sys.platform != "win32":
            import termios
            import tty

            restoring.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSANOW)
            before = signal.signal(signal.SIGWINCH, lambda *_: unsent.put(b""))
            restoring.callback(signal.signal, signal.SIGWINCH, before)
            unsent.put(b"")  # in case it has changed during the wake
        threading.Thread(target=_read_keys, args=[unsent], daemon=True).start()
        threading.Thread(target=_send, args=[client, path, unsent], daemon=True).start()
        yield


def has_unread_input() -> bool:
    """Whether bytes are waiting in a pipe or a file on standard input."""
    if sys.platform == "win32" or os.isatty(0):
        return False
    import fcntl
    import termios

    try:
        return any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:  # a device such as /dev/null
        return False


def _read_keys(unsent: SimpleQueue[bytes]) -> None:
    with suppress(OSError):
        while keys := os.read(0, _PIECE):
            unsent.put(keys)
    # A terminal loses Ctrl-D when its mode changes, as it does at each prompt of a REPL.
    while True:
        unsent.put(_END_OF_INPUT)
        time.sleep(_END_REPEATED_EVERY)


def _send(client: Client, path: str, unsent: SimpleQueue[bytes]) -> None:
    import httpx

    # The stream of output reports a command that has ended, or a box that has gone.
    with suppress(httpx.HTTPError), client.connection() as connection:
        while True:
            keys = unsent.get()
            while len(keys) < _PIECE and not unsent.empty():
                keys += unsent.get()
            connection.post(path, json={"keys": b64encode(keys).decode(), **_size()})


def _size() -> dict[str, int]:
    for descriptor in (0, 1):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            return {"rows": rows or 24, "columns": columns or 80}
    return {}
