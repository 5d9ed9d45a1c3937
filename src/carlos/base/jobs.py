"""Runs slow work as jobs, each in a forked process.

A job holds no GIL of the box's, and its memory goes with it.
"""

import asyncio
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from carlos.base import forker, progress
from carlos.base.tasks import finishing
from carlos.model.errors import CarlosError

P = ParamSpec("P")
T = TypeVar("T")


class Priority(Enum):
    URGENT = auto()  # somebody is waiting
    BACKGROUND = auto()
    TRANSFER = auto()  # mostly waits for the store


class Jobs(Protocol):
    async def run(
        self, priority: Priority, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a job and return its result. If this is cancelled, the job ends before it raises."""


class ForkedJobs:
    def __init__(self, cores: int, *modules: str) -> None:
        self._modules = modules
        self._slots = {
            Priority.URGENT: asyncio.Semaphore(32),
            Priority.BACKGROUND: asyncio.Semaphore(max(2, cores // 2)),
            Priority.TRANSFER: asyncio.Semaphore(8),
        }
        self._start_forker()

    async def run(
        self, priority: Priority, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        order = forker.frame(
            (partial(job, *args, **kwargs), 0 if priority is Priority.URGENT else 19)
        )
        async with self._slots[priority]:
            reader, writer = await asyncio.open_unix_connection(sock=self._fork())
            try:
                writer.write(order)
                return cast(T, await _outcome(reader))
            except asyncio.CancelledError:
                with suppress(OSError, RuntimeError):  # it has gone already
                    writer.write_eof()
                    await finishing(reader.read())
                raise
            finally:
                writer.close()

    def close(self) -> None:
        self._orders.close()
        self._forker.kill()
        self._forker.wait()

    def _fork(self) -> socket.socket:
        if self._forker.poll() is not None:
            self.close()
            self._start_forker()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._orders, [b"!"], [theirs.fileno()])
        return ours

    def _start_forker(self) -> None:
        self._orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._forker = subprocess.Popen(
                [sys.executable, "-Pm", forker.__name__, str(theirs.fileno()), *self._modules],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )


async def _outcome(reader: asyncio.StreamReader) -> Any:
    while True:
        try:
            (size,) = forker.LENGTH.unpack(await reader.readexactly(forker.LENGTH.size))
            kind, value = pickle.loads(await reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise CarlosError("a job's process died", "is the box out of memory?") from None
        if kind == "result":
            return value
        if kind == "error":
            raise value
        progress.tell(value)
