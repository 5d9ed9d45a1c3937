"""The box's end of a spawner (see `sandbox/spawner.py`), and of each child that it forks.

A child is followed from its order until the last of its processes is gone.
"""

import asyncio
import errno
import logging
import marshal
import os
import signal
import socket
import struct
import subprocess
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from carlos.base.process.cgroups import NO_CGROUP, Cgroup
from carlos.base.process.freezing import Frozen
from carlos.base.process.interface import exit_in_words
from carlos.base.process.listeners import Listener, listeners_of
from carlos.base.process.networks import Network
from carlos.base.process.output import Output
from carlos.base.process.pausing import resume
from carlos.base.process.programs import command_for
from carlos.base.process.tree import LaunchRecords, ProcessTree, read_stat, until_readable
from carlos.base.sandbox.kernel import memfd_create, pidfd_open
from carlos.base.sandbox.spawner import CANNOT_START, FORK, GO, ORDER, START, Order
from carlos.base.tasks import finishing, first_of, forever

log = logging.getLogger(__name__)

_CREDENTIALS = struct.Struct("iII")

Stdio = tuple[int, int, int]

T = TypeVar("T")

_LIMITS_CHECKED_EVERY = 2
_TEMPLATE_FORKS_WITHIN = 2
_PAGED_OUT_AGAIN_AT = 0.75  # of the memory that it had at first
_UNKNOWN = 255  # its parent was killed, so its status went to another


class Spawner:
    is_trusted = True

    def __init__(self, orders: socket.socket) -> None:
        self._orders = orders

    def fork(self, marker: str, users: int | None) -> "Line":
        """Ask for a child, and return at once. If the spawner has gone, the line has no child."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, suppress(OSError):
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            socket.send_fds(
                self._orders, [FORK + marker.encode()], [theirs.fileno(), *filter(None, [users])]
            )
        return Line(ours)

    def reap(self, pid: int) -> None:
        with suppress(OSError):
            self._orders.send(b"%d" % pid)

    def close(self) -> None:
        self._orders.close()


class PlainSpawner(Spawner):
    def __init__(self) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        super().__init__(ours)
        with theirs:
            self._process = subprocess.Popen(
                command_for("spawner"),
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


class Line:
    """The socket to one child.

    Sending to a child that has gone does nothing, as its exit shows that.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock

    def start(self) -> None:
        with suppress(OSError):
            self._socket.send(START)

    async def greeting(self) -> tuple[int, bytes] | None:
        """The child's pid and what it says, or None if there was no fork."""
        await until_readable(self._socket.fileno())
        message, notes, _, _ = self._socket.recvmsg(16, socket.CMSG_SPACE(_CREDENTIALS.size))
        return (_CREDENTIALS.unpack(notes[0][2])[0], message) if message else None

    def send(self, order: Order, stdio: Stdio) -> None:
        with os.fdopen(memfd_create("order"), "wb", buffering=0) as written:
            written.write(marshal.dumps({**order}))
            with suppress(ConnectionError):
                socket.send_fds(self._socket, [ORDER], [*stdio, written.fileno()])

    def release(self, *network: int) -> None:
        with suppress(ConnectionError):
            socket.send_fds(self._socket, [GO], network)

    def close(self) -> None:
        self._socket.close()


class Child:
    """A launched process. It is forked by `start` at the latest, and then waits for `begin`."""

    def __init__(
        self,
        spawner: Spawner,
        tree: ProcessTree,
        launch_records: LaunchRecords,
        users: int | None = None,
    ) -> None:
        """`users` is a user namespace for it to enter."""
        self.tree = tree
        self.cgroup = NO_CGROUP
        self.spawner = spawner
        self.on_stopped: Callable[[Child], Awaitable[None]] | None = None
        self._launch_records = launch_records
        self._stop_timeout = 0 if tree.is_template else launch_records.timeout
        self._line = spawner.fork(tree.marker * tree.has_namespace, users)
        self._output: Output | None = None
        self._breach: str | None = None
        self._is_in_cgroup = spawner.is_trusted  # then it moves itself
        self.is_running = asyncio.Event()  # clear while it is frozen
        self.is_running.set()
        self._frozen: Frozen | None = None
        self._freezing = asyncio.Lock()  # a stop thaws only what has been frozen in full
        self._pages_out_from = 0.0  # bytes in memory
        self._stopping: asyncio.Task[None] | None = None
        self._awaits_start = tree.has_namespace
        self._has_begun = asyncio.Event()
        self._born = asyncio.create_task(self._learn_pid())
        self.exited = asyncio.create_task(self._exit_status())

    def start(self) -> None:
        if self._awaits_start:
            self._awaits_start = False
            self._line.start()

    def limit_to(self, cgroup: Cgroup) -> None:
        """Make its cgroup. A template's child needs it before the next await. Raises OSError."""
        self.cgroup = cgroup
        self.tree = replace(self.tree, cgroups=sorted({*map(str, cgroup.directories.values())}))
        self._launch_records.note(self.tree)
        cgroup.create()

    def begin(
        self,
        order: Order,
        stdio: Stdio,
        output: Output,
        prepared: Awaitable[None] | None,
        network: Network | None,
    ) -> None:
        self._output = output
        self._has_begun.set()
        self._line.send(order, stdio)
        awaited: list[Awaitable[object]] = [] if self._is_in_cgroup else [self._born]
        awaited += [prepared] if prepared else []
        awaited += [network.made] if network else []
        asyncio.gather(*awaited).add_done_callback(partial(self._release_if_ready, network))

    async def pid(self) -> int:
        await asyncio.shield(self._born)
        return self.tree.leader

    def ending(self) -> str:
        return self._breach or exit_in_words(self.exited.result())

    def last_output(self) -> str:
        return self._output.tail() if self._output else ""

    async def listeners(self) -> list[Listener]:
        await self.pid()
        return await asyncio.to_thread(lambda: listeners_of(self.tree.pids()))

    async def page_out(self) -> bool:
        """Do it at first, and again only once most has come back, so what requests touch stays."""
        if (before := self.cgroup.resident()) is None or before < self._pages_out_from:
            return False
        if not await asyncio.to_thread(self.cgroup.page_out):
            return False
        self._pages_out_from = self._pages_out_from or before * _PAGED_OUT_AGAIN_AT
        return True

    async def freeze(self) -> None:
        async def freeze() -> None:
            self._frozen = await asyncio.to_thread(Frozen, self.tree)

        async with self._freezing:
            if not self._stopping:
                self.is_running.clear()
                await finishing(freeze())

    def thaw(self) -> bool:
        frozen, self._frozen = self._frozen, None
        self.is_running.set()
        if frozen is None:
            return True
        is_whole = frozen.thaw()
        resume([self.tree.leader] if self.tree.leader else [])  # see `Launcher.end_pauses`
        return is_whole

    async def stop(self) -> None:
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    def end_for(self, reason: str) -> Coroutine[None, None, None]:
        """Kill its process group at once, and give this as its ending. Await it for the rest."""

        async def end() -> None:
            await self.pid()
            await self._end(timeout=0)

        self._breach = reason
        if self.tree.leader and not self._stopping:  # after a stop its pid may be another's
            with suppress(ProcessLookupError):
                os.killpg(self.tree.leader, signal.SIGKILL)
        return end()

    async def kill(self) -> None:
        self._stop_timeout = 0
        await self.stop()

    def _release_if_ready(self, network: Network | None, ready: asyncio.Future[Any]) -> None:
        """Let the child run, if all went well. Otherwise it exits as not started."""
        if not (ready.cancelled() or ready.exception() or self._stopping) and self._is_in_cgroup:
            to_enter = [network.made.result()] if network and self.spawner.is_trusted else []
            self._line.release(*to_enter)
        elif not ready.cancelled() and isinstance(error := ready.exception(), OSError):
            self._breach = f"could not be given its network: {error}"
        self._born.add_done_callback(lambda _: self._line.close())

    async def _learn_pid(self) -> None:
        with suppress(OSError):
            timeout = None if self.spawner.is_trusted else _TEMPLATE_FORKS_WITHIN
            if not (greeting := await asyncio.wait_for(self._line.greeting(), timeout)):
                return
            pid, first = greeting[0], int(greeting[1]) if self.tree.has_namespace else 0
            stat = await _retry_open(read_stat, pid)
            self.tree = self.tree.led_by(pid, stat.started if stat else 0, first)
            if not self.spawner.is_trusted:  # its code could misuse a cgroup's files, so we move it
                await asyncio.to_thread(self.cgroup.take_in, pid)
                self._is_in_cgroup = True
            self._launch_records.note(self.tree)  # without this, the marker still finds nearly all

    async def _exit_status(self) -> int:
        await self._born
        if not self.tree.leader:
            return CANNOT_START
        with suppress(ProcessLookupError):
            await self._until_exit(await _retry_open(pidfd_open, self.tree.leader))
        self._breach = self._breach or self.cgroup.breach()
        # It is left unreaped until the stop, so that its pid keeps naming this launch's session.
        stat = await _retry_open(read_stat, self.tree.leader)
        return os.waitstatus_to_exitcode(stat.wait_status) if stat else _UNKNOWN

    async def _until_exit(self, handle: int) -> None:
        """Wait for the first process to exit, and end them all if a limit is passed.

        The kernel alone would only kill one process, or refuse a fork.
        """
        try:
            while breach := await first_of(until_readable(handle), self._next_breach()):
                await self.end_for(breach)
        finally:
            os.close(handle)

    async def _next_breach(self) -> str | None:
        await self._has_begun.wait()
        while self.cgroup.directories:
            await self.is_running.wait()  # a frozen launch passes no limit
            await asyncio.sleep(_LIMITS_CHECKED_EVERY)
            if breach := self.cgroup.breach():
                return breach
        return await forever()

    async def _end(self, timeout: float) -> None:
        await self._retrying(lambda: self.tree.end(timeout))

    async def _retrying(self, ending: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await ending()
            except OSError as error:  # out of descriptors; giving up would leave it running
                log.error("cannot stop process %d yet: %s", self.tree.leader, error)
                await asyncio.sleep(1)

    async def _stop(self) -> None:
        self.start()
        await self._born
        self._line.close()
        async with self._freezing:
            self.thaw()
        await self._end(self._stop_timeout)
        await self.exited
        if self.tree.leader:
            self.spawner.reap(self.tree.leader)
        for first in await self._retrying(self.tree.end_namespace):
            self.spawner.reap(first)
        if self._output:
            self._output.close()
        await asyncio.to_thread(self._launch_records.remove, self.tree)
        if self.on_stopped:
            await self.on_stopped(self)


def running_groups(children: Iterable[Child]) -> list[int]:
    """Their process groups, but for frozen ones, which must stay so."""
    return [one.tree.leader for one in children if one.tree.leader and one.is_running.is_set()]


async def _retry_open(opener: Callable[[int], T], pid: int) -> T:
    """Call `opener`, and try again for as long as descriptors are used up."""
    while True:
        try:
            return opener(pid)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
        await asyncio.sleep(0.1)
