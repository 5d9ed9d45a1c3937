"""Apps have process ids of their own. This gives the ones by which a test knows them."""

import os
import socket
import struct
import threading
from contextlib import suppress
from functools import cache

from carlos.base.process.tree import pid_inside
from tests.support.waiting import descendants


@cache
def tell_pids_in(directory):
    """Tells each process that connects to the socket `pids` there its id."""
    (directory / "pids").unlink(missing_ok=True)
    handle = os.open(directory, os.O_PATH)  # the whole path may be too long for a socket
    listener = socket.create_server(f"/proc/self/fd/{handle}/pids", family=socket.AF_UNIX)
    os.close(handle)

    def tell():
        while True:
            with suppress(OSError), listener.accept()[0] as caller:
                peer = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                caller.send(b"%d" % struct.unpack("3i", peer)[0])

    threading.Thread(target=tell, daemon=True).start()


def outer_pid(inner, below):
    """Of the process that knows itself as `inner`, among another's descendants. None if gone."""
    for pid in descendants(below):
        with suppress(OSError):
            if pid_inside(pid) == int(inner):
                return pid
    return None
