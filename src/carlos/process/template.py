"""The box's end of a template (see `sandbox/template.py`), which runs a member's libraries."""

import asyncio
import json
import os
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from carlos.process.child import Child
from carlos.process.family import until_readable
from carlos.process.interface import StartFailed
from carlos.process.launcher import Launch, Launcher
from carlos.process.spawning import Spawner
from carlos.sandbox.template import LONGEST_MESSAGE
from carlos.system.tasks import Tasks

_PATIENCE = 120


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
        self._spare: Child | None = None
        self._chores = Tasks()
        with theirs:
            self.process = launcher.launch(replace(spec, stdin=theirs.fileno(), is_template=True))

    async def load(self, modules: Sequence[str], varying: Collection[str]) -> Report:
        """Raises StartFailed."""
        try:
            self._orders.send(json.dumps({"modules": modules, "varying": [*varying]}).encode())
            await asyncio.wait_for(until_readable(self._orders.fileno()), _PATIENCE)
            return Report.model_validate_json(self._orders.recv(LONGEST_MESSAGE))
        except (OSError, ValidationError) as error:
            last_line = self.process.last_output().rpartition("\n")[2][:200]
            raise StartFailed(f"its template failed: {last_line or type(error).__name__}") from None

    def keep_spare(self, spec: Launch) -> None:
        """Fork ahead, as a move into a cgroup waits 15 ms or so for the kernel."""
        if self._spare is None:
            with suppress(StartFailed):
                self._spare = self._launcher.fork(replace(spec, template=self))

    def drop_spare(self) -> None:
        if self._spare:
            self._chores.spawn(self._spare.stop(), "ending a spare process")
        self._spare = None

    def warm(self, spec: Launch, line: str) -> Launch:
        limits = self._launcher.limits_for(spec)
        if self._spare and (self._spare.exited.done() or self._spare.cgroup.limits != limits):
            self.drop_spare()
        spare, self._spare = self._spare, None
        pid, thawing = self.process.family.leader, None
        if frozen := [p for p in (spec.access.write if spec.access else ()) if _is_frozen(pid, p)]:
            thawing = self._chores.spawn(self._thaw(pid, frozen), "thawing")
        return replace(spec, command=[line], template=self, spare=spare, prepared=thawing)

    async def _thaw(self, pid: int, paths: list[Path]) -> None:
        await self._launcher.thaw_for(pid, paths)
        if any(_is_frozen(pid, path) for path in paths):
            raise StartFailed("a template cannot be given an instance's directories")

    async def stop(self) -> None:
        """Its instances live on."""
        self.drop_spare()
        await self._chores.join()
        self.close()
        await self.process.stop()


def _is_frozen(pid: int, path: Path) -> bool:
    with suppress(OSError):
        return bool(os.statvfs(f"/proc/{pid}/root{path.resolve()}").f_flag & os.ST_RDONLY)
    return False
