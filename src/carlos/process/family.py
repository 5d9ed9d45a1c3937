"""Finds and ends everything that one launch started.

A process belongs to a launch if it has the launch's marker in its environment, is in the
launch's cgroup or session, or is the child of one that belongs. The marker follows a process
through `setsid` and a crash of the box; the others catch one that clears its environment.
"""

import asyncio
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from carlos.sandbox.template import MARKER_VARIABLE


class Stat(NamedTuple):
    pid: int
    parent: int
    session: int
    started: int  # with the pid, this names one process for as long as the machine is up
    alive: bool
    wait_status: int  # of one that has exited


@dataclass(frozen=True)
class Family:
    marker: str
    leader: int = 0
    started: int = 0
    cgroups: Sequence[str] = ()
    is_template: bool = False  # its children are other launches

    def led_by(self, leader: int, started: int) -> "Family":
        return replace(self, leader=leader, started=started)

    async def end(self, patience: float) -> None:
        """SIGTERM to all, then SIGKILL to those left after `patience` seconds."""
        known: set[tuple[int, int]] = set()
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._signal_until_gone(signal.SIGTERM, known)
                return
        await self._signal_until_gone(signal.SIGKILL, known)

    def pids(self) -> list[int]:
        return [member.pid for member in self._members(frozenset())]

    async def _signal_until_gone(self, number: int, known: set[tuple[int, int]]) -> None:
        # A member may start another between the search and its signal.
        while members := await asyncio.to_thread(self._members, frozenset(known)):
            known.update((member.pid, member.started) for member in members)
            await asyncio.gather(*(_signal_and_wait(member, number) for member in members))

    def _members(self, known: frozenset[tuple[int, int]]) -> list[Stat]:
        young = [stat for stat in all_processes() if stat.started >= self.started]
        pids = {
            stat.pid
            for stat in young
            if (stat.pid, stat.started) in known | {(self.leader, self.started)}
            or self._is_marked(stat.pid)
        }
        pids |= self._in_cgroups()
        # Each launch starts its own session, so a member's session holds only members.
        sessions = {stat.session for stat in young if stat.pid in pids} - {os.getsid(0)}
        pids |= {stat.pid for stat in young if stat.session in sessions}
        while not self.is_template and (
            children := {s.pid for s in young if s.parent in pids} - pids
        ):
            pids |= children
        return [stat for stat in young if stat.pid in pids and stat.alive]

    def _in_cgroups(self) -> set[int]:
        with suppress(FileNotFoundError):
            lists = (Path(cgroup, "cgroup.procs").read_text() for cgroup in self.cgroups)
            return {int(pid) for text in lists for pid in text.split()}
        return set()

    def _is_marked(self, pid: int) -> bool:
        try:
            environment = Path(f"/proc/{pid}/environ").read_bytes()
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            return False
        return f"{MARKER_VARIABLE}={self.marker}".encode() in environment.split(b"\0")


def read_stat(pid: int) -> Stat | None:
    try:
        line = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    fields = line.rpartition(b")")[2].split()  # the name before it may hold anything
    state, parent, session, threads, started = (fields[i] for i in (0, 1, 3, 17, 19))
    alive = state not in b"ZX" or int(threads) > 1
    return Stat(pid, int(parent), int(session), int(started), alive, int(fields[49]))


def all_processes() -> Iterator[Stat]:
    for entry in os.scandir("/proc"):
        if entry.name.isdecimal() and (stat := read_stat(int(entry.name))):
            yield stat


async def _signal_and_wait(member: Stat, number: int) -> None:
    try:
        handle = os.pidfd_open(member.pid)
    except ProcessLookupError:
        return
    try:
        # The handle is only ours if the pid was not reused before it was opened.
        if (now := read_stat(member.pid)) and now.started == member.started:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, number)
            await until_readable(handle)
    finally:
        os.close(handle)


async def until_readable(handle: int) -> None:
    """For a process's handle, that is when it exits."""
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(handle, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(handle)
