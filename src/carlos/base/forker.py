"""The parent of job processes. It imports their modules once, and forks for each job.

A job's process reads the job from its socket, and writes back its progress and its outcome. It dies
as soon as the other end closes, which is how a job is cancelled and why none outlives the box.
"""

import gc
import importlib
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import traceback
from functools import partial

from carlos.base import progress
from carlos.model.errors import CarlosError

LENGTH = struct.Struct("!I")


def frame(message: object) -> bytes:
    body = pickle.dumps(message)
    return LENGTH.pack(len(body)) + body


def main(descriptor: int, modules: list[str]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # A service manager signals every process at once, but the box still needs jobs to save data.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # otherwise a job's first collection would copy every page
    gc.enable()
    orders = socket.socket(fileno=descriptor)
    while received := socket.recv_fds(orders, 1, 1)[1]:
        with socket.socket(fileno=received[0]) as line:
            if os.fork() == 0:
                try:
                    orders.close()
                    signal.signal(
                        signal.SIGCHLD, signal.SIG_DFL
                    )  # otherwise every exit status is 0
                    _work(line)
                finally:
                    os._exit(0)


def _work(line: socket.socket) -> None:
    (size,) = LENGTH.unpack(line.recv(LENGTH.size, socket.MSG_WAITALL))
    job, niceness = pickle.loads(line.recv(size, socket.MSG_WAITALL))
    threading.Thread(target=_die_with, args=(line,), daemon=True).start()
    os.nice(niceness)  # of this thread alone, so a cancellation is still prompt
    progress.listener.set(partial(_send, line, "news"))
    try:
        _send(line, "result", job())
    except (CarlosError, OSError) as error:
        _send(line, "error", error)
    except Exception:
        _send(line, "error", RuntimeError(traceback.format_exc()))


def _send(line: socket.socket, kind: str, value: object) -> None:
    line.sendall(frame((kind, value)))


def _die_with(line: socket.socket) -> None:
    try:
        line.recv(1)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
