"""The box's end of a template (see `sandbox/template.py`), which runs a member's libraries."""

import asyncio
import json
import marshal
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from carlos.base.process.child import Child, Spawner
from carlos.base.process.interface import StartFailed
from carlos.base.process.launcher import Environment, Launch, Launcher, Spare
from carlos.base.process.programs import command_for
from carlos.base.process.tree import pid_inside, until_readable
from carlos.base.sandbox import mount_helper
from carlos.base.sandbox.template import LONGEST_MESSAGE
from carlos.base.tasks import Tasks

_LOADED_WITHIN = 120
_MOUNTED_WITHIN = 2


class Report(BaseModel):
    modules: int
    left_out: list[str]
    variables_read: set[str]


class Template(Spawner):
    is_trusted = False

    def __init__(self, launcher: Launcher, spec: Launch) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        super().__init__(ours)
        ours.setblocking(False)
        self._launcher = launcher
        self._spare: Spare | None = None
        self._tasks = Tasks()
        self._mount_helper: MountHelper | None = None
        self._spec = spec
        with theirs:
            self.process = launcher.launch(replace(spec, stdin=theirs.fileno(), is_template=True))

    async def load(self, modules: Sequence[str], varying: Collection[str]) -> Report:
        """Have the template import these modules, and return its report. Raises StartFailed."""
        isolation, access = self._launcher.confinement.isolation, self._spec.access
        wanted = {"modules": modules, "varying": [*varying], "is_isolated": bool(isolation)}
        wanted["has_networks"] = bool(self._launcher.confinement.networks)
        try:
            self._orders.send(json.dumps(wanted).encode())
            self._mount_helper = (
                MountHelper(self._launcher, self._spec.owner) if isolation else None
            )
            await asyncio.wait_for(until_readable(self._orders.fileno()), _LOADED_WITHIN)
            report = Report.model_validate_json(self._orders.recv(LONGEST_MESSAGE))
            if self._mount_helper and isolation and access:
                self._mount_helper.attach(await self.process.pid(), isolation.uncovered(access))
            return report
        except (OSError, ValidationError) as error:
            last_line = self.process.last_output().rpartition("\n")[2][:200]
            raise StartFailed(f"its template failed: {last_line or type(error).__name__}") from None

    def reap(self, pid: int) -> None:
        with suppress(OSError):
            super().reap(pid_inside(pid))

    def keep_spare(self, spec: Launch) -> None:
        """Fork ahead, as a move into a cgroup waits 15 ms or so for the kernel."""
        if self._spare is None:
            with suppress(StartFailed):
                self._spare = self._launcher.fork_from_template(
                    replace(spec, template=self, group=None)
                )

    def drop_spare(self) -> None:
        if self._spare:
            self._tasks.spawn(self._spare.stop(), "ending a spare process")
        self._spare = None

    def warm(self, spec: Launch, line: str) -> Launch:
        if self._spare and not self._launcher.suits(self._spare, spec):
            self.drop_spare()
        spec, mounting = replace(spec, command=[line], template=self), None
        spare, self._spare = self._spare or self._launcher.fork_from_template(spec), None
        if self._mount_helper and spec.access:
            mounting = self._tasks.spawn(
                self._mount_helper.make_writable(spare.child, spec.access.write), "mounting"
            )
        return replace(spec, spare=spare, prepared=mounting)

    async def stop(self) -> None:
        """Stop the template. The instances that it has forked go on running."""
        self.drop_spare()
        await self._tasks.join()
        self.close()
        if self._mount_helper:
            await self._mount_helper.stop()
        await self.process.stop()


class MountHelper:
    """The box's end of a template's mount helper (see `sandbox/mount_helper.py`)."""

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
            async with asyncio.timeout(_MOUNTED_WITHIN):
                await until_readable(self._orders.fileno())
        except TimeoutError:
            self._orders.close()  # otherwise a late answer would pass for the next
            raise
        return marshal.loads(self._orders.recv(mount_helper.LONGEST_MESSAGE))
