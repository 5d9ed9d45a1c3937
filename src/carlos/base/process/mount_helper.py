"""The box's end of a template's mount helper (see `sandbox/mount_helper.py`)."""

import asyncio
import marshal
import socket
from collections.abc import Sequence
from pathlib import Path

from carlos.base.process.child import Child
from carlos.base.process.interface import StartFailed
from carlos.base.process.launcher import Environment, Launch, Launcher
from carlos.base.process.spawning import command_for
from carlos.base.process.tree import until_readable
from carlos.base.sandbox.mount_helper import LONGEST_MESSAGE

_TIMEOUT = 2


class MountHelper:
    def __init__(self, launcher: Launcher, owner: str) -> None:
        self._orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._one_at_a_time = asyncio.Lock()
        spec = Launch(
            command_for("mount_helper"),
            Path("/"),
            Environment({}),
            lambda _: None,
            access=None,
            owner=owner,
            stdin=theirs.fileno(),
        )
        with theirs:
            self._process = launcher.launch(spec)

    def attach(self, template: int, covered: list[str]) -> None:
        """Tell the helper its template's pid, once the template has its own mounts."""
        self._orders.send(marshal.dumps((template, covered)))

    async def make_writable(self, child: Child, paths: Sequence[Path]) -> None:
        """Make these paths writable for one child of the template. Raises StartFailed."""
        if not (pid := await child.pid()):
            raise StartFailed("its template could not fork, or make a namespace for the child")
        order = marshal.dumps((pid, list(map(str, paths))))
        try:
            async with self._one_at_a_time:
                problem = await self._ask(order)
        except (OSError, EOFError):
            problem = "its mount helper does not answer"
        if problem:
            raise StartFailed(f"a warm instance cannot be given its directories: {problem}")

    async def stop(self) -> None:
        self._orders.close()
        await self._process.kill()

    async def _ask(self, order: bytes) -> object:
        self._orders.send(order)
        try:
            async with asyncio.timeout(_TIMEOUT):
                await until_readable(self._orders.fileno())
        except TimeoutError:
            self._orders.close()  # otherwise a late answer would pass for the next
            raise
        return marshal.loads(self._orders.recv(LONGEST_MESSAGE))
