"""Starts `carlos` by forking an interpreter that has imported it already.

Imports are nine tenths of a command's time, and most of a box's start. Each fork is still a process
of its own, which runs the real entry point with its own arguments, variables and streams.
"""

import gc
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from tempfile import TemporaryFile

from carlos.base.sandbox.kernel import pidfd_open
from carlos.model.warmth import differing_at_start

_MODULES = (
    "carlos.server.serve",
    "carlos.server.life",
    "httpx",
    "httpcore",
    "rich.table",
    "typer._adapters",
)


class Preloaded:
    """The interpreter that forks. Any thread may use it."""

    def __init__(self):
        ours, theirs = socket.socketpair()
        self._variables = dict(os.environ)
        self._line, self._lock = Connection(ours.detach()), threading.Lock()
        with theirs:
            command = [sys.executable, "-P", __file__, str(theirs.fileno())]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], **pipes)

    def suits(self, env):
        """Whether a new interpreter with these variables would start as this one did."""
        return differing_at_start(env, self._variables) is None

    def start(self, arguments, env, cwd, streams):
        return Fork(self, self.ask((arguments, env, os.fspath(cwd or os.curdir)), streams))

    def run(self, arguments, env, timeout, cwd=None, input=""):
        """Like `subprocess.run` with `capture_output` and `text`."""
        with ExitStack() as stack:
            given, *written = (stack.enter_context(TemporaryFile("w+")) for _ in range(3))
            given.write(input)
            given.seek(0)
            fork = self.start(arguments, env, cwd, [given, *written])
            stack.callback(fork.send_signal, signal.SIGKILL)
            status = fork.wait(timeout)
            for stream in written:
                stream.seek(0)
            return subprocess.CompletedProcess(arguments, status, *(s.read() for s in written))

    def ask(self, order, streams=()):
        with self._lock:
            try:
                self._line.send(order)
                for stream in streams:
                    send_handle(self._line, stream.fileno(), self._process.pid)
                return self._line.recv()
            except (EOFError, ConnectionError):
                raise RuntimeError(self._process.communicate()[1].decode()) from None

    def close(self):
        self._line.close()
        self._process.communicate()


class Fork:
    """One forked `carlos`, with the parts of `subprocess.Popen` that tests use."""

    def __init__(self, parent, pid):
        self.pid, self.returncode = pid, None
        self._parent, self._lock = parent, threading.Lock()

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        with self._lock:
            if self.returncode is not None:
                return self.returncode
            handle = pidfd_open(self.pid)
        with os.fdopen(handle), select.epoll() as exits:
            exits.register(handle, select.EPOLLIN)
            if not exits.poll(timeout):
                raise subprocess.TimeoutExpired("carlos", timeout)
        with self._lock:
            if self.returncode is None:
                self.returncode = self._parent.ask(self.pid)
        return self.returncode

    def send_signal(self, number):
        with self._lock:
            if self.returncode is None:  # it has not been reaped, so the pid is still its own
                os.kill(self.pid, number)


def _fork_on_request(line):
    """Fork for each command, and reap for each pid. This returns only in a fork."""
    while True:
        try:
            order = line.recv()
        except EOFError:
            os._exit(0)
        if isinstance(order, int):
            line.send(os.waitstatus_to_exitcode(os.waitpid(order, 0)[1]))
            continue
        streams = [recv_handle(line) for _ in range(3)]
        pid = os.fork()
        for number, stream in enumerate(streams):
            if not pid:
                os.dup2(stream, number)
            os.close(stream)
        if not pid:
            line.close()
            return order
        line.send(pid)


if __name__ == "__main__":
    from carlos.cli.main import main

    for module in _MODULES:
        import_module(module)
    gc.freeze()  # otherwise a fork's first collection would copy every page
    sys.argv[1:], variables, directory = _fork_on_request(Connection(int(sys.argv[1])))
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(directory)
    try:
        main()
    except SystemExit as ending:
        if sys.argv[1:2] == ["serve"]:  # tests read what a box logs as its interpreter ends
            raise
        sys.stdout.flush()
        os._exit(ending.code or 0)  # taking the interpreter apart would be half of the time
