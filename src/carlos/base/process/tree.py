"""Finds, measures and ends everything that one launch started.

A confined launch's cgroup lists its processes. Otherwise all the machine's are searched. One
belongs if it has the launch's marker in its environment, is in the launch's cgroup or session, or
is the child of one that belongs. The marker follows a process through `setsid` and a crash of the
box; the others catch one that clears its environment.
"""

import asyncio
import errno
import json
import logging
import os
import re
import signal
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from carlos.base.files import make_directory, remove_if_empty
from carlos.base.machine import place_of
from carlos.base.sandbox.kernel import pidfd_open, pidfd_send_signal
from carlos.base.sandbox.processes import FIRST_OF
from carlos.base.sandbox.template import MARKER_VARIABLE

log = logging.getLogger(__name__)

_SHARE_TO_PASS_IT_ON = 0.25  # of the timeout: how long parents have to stop their children
_TIME_TO_HANDLE_IT = 0.25  # seconds, for a signal that a parent passed on just before it exited
_PSS = re.compile(rb"^Pss: +(\d+) kB", re.MULTILINE)


class Stat(NamedTuple):
    pid: int
    parent: int
    session: int
    started: int  # with the pid, this names one process for as long as the machine is up
    alive: bool
    wait_status: int  # of one that has exited
    handles_sigterm: bool

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.started


@dataclass(frozen=True)
class ProcessTree:
    marker: str
    leader: int = 0
    started: int = 0
    cgroups: Sequence[str] = ()
    is_template: bool = False  # its children are other launches
    has_namespace: bool = False
    first: int = 0  # the pid of that namespace's first process, once it is known
    is_confined: bool = False  # and so cannot leave its cgroup

    @property
    def is_listed(self) -> bool:
        """Whether its cgroup lists all its processes, and no others."""
        return bool(self.is_confined and self.leader and self.cgroups and not self.is_template)

    def led_by(self, leader: int, started: int, first: int = 0) -> "ProcessTree":
        return replace(self, leader=leader, started=started, first=first)

    async def end(self, timeout: float) -> None:
        """SIGTERM to each, then SIGKILL to those left after `timeout` seconds."""
        known: set[tuple[int, int]] = set()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._terminate(timeout * _SHARE_TO_PASS_IT_ON, known)
                return
        # A process may start another between the search and its signal.
        while processes := await self._find(known):
            for process in processes:
                send_signal(process, signal.SIGKILL)
            await _until_one_exits(processes)

    async def end_namespace(self) -> list[int]:
        """Kill its namespace's first process, and so whatever is left there. Returns that pid."""
        if not self.has_namespace:
            return []
        first = await asyncio.to_thread(self._first)
        return [first.pid] if first and send_signal(first, signal.SIGKILL) else []

    def processes(self) -> list[Stat]:
        return self._processes(frozenset())

    def pids(self) -> list[int]:
        return [process.pid for process in self.processes()]

    def known_pids(self) -> set[int]:
        """Those that are found without a search, which in a cgroup is all."""
        return self._in_cgroups() | {self.leader}

    async def _terminate(self, grace: float, known: set[tuple[int, int]]) -> None:
        """Send SIGTERM to each process once its parent has gone, or else after `grace` seconds.

        Wrappers such as npm pass SIGTERM on, and a second one kills a program whose handler runs
        only once. So a process that has given up its handler meanwhile gets none.
        """
        loop = asyncio.get_running_loop()
        processes, overdue_at = await self._find(known), loop.time() + grace
        at_first = {process.identity: process for process in processes}
        signalled: set[tuple[int, int]] = set()
        while processes:
            pids, left = {process.pid for process in processes}, overdue_at - loop.time()
            due = [
                at_first.get(process.identity, process)
                for process in processes
                if process.identity not in signalled
                and (process.parent not in pids or (left <= 0 and process.identity in at_first))
            ]
            if signalled and any(process.handles_sigterm for process in due):
                await asyncio.sleep(_TIME_TO_HANDLE_IT)
            for process in due:
                send_signal(process, signal.SIGTERM)
            for process in due if signalled else processes:
                send_signal(process, signal.SIGCONT)  # a box that died may have left it frozen
            signalled.update(process.identity for process in due)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(overdue_at if left > 0 else None):
                    await _until_one_exits(processes)
            processes = await self._find(known)

    async def _find(self, known: set[tuple[int, int]]) -> list[Stat]:
        """Find the processes, and add them to `known` so that orphans are still found later."""
        processes = await asyncio.to_thread(self._processes, frozenset(known))
        known.update(process.identity for process in processes)
        return processes

    def _processes(self, known: frozenset[tuple[int, int]]) -> list[Stat]:
        if not (self.is_listed and Path(self.cgroups[0]).exists()):
            return self._search(known)
        # A cgroup may stop listing a process that has yet to let go of its files.
        earlier = known | {(self.leader, self.started)}
        found = {s.pid: s for pid, _ in earlier if (s := read_stat(pid)) and s.identity in earlier}
        checked = set(found)
        while new := self._in_cgroups() - checked:  # one may fork and exit before it is read
            found |= {stat.pid: stat for stat in map(read_stat, new) if stat}
            checked |= new
            if any(stat.alive for stat in found.values()):
                break
        return sorted(stat for stat in found.values() if stat.alive)

    def _search(self, known: frozenset[tuple[int, int]]) -> list[Stat]:
        young = [stat for stat in all_processes() if stat.started >= self.started]
        pids = {
            stat.pid
            for stat in young
            if stat.identity in known | {(self.leader, self.started)} or self._is_marked(stat.pid)
        }
        pids |= self._in_cgroups()
        if self.has_namespace and not self.is_template and (first := self._first()):
            pids |= {stat.pid for stat in young if stat.parent == first.pid}  # its orphans
        # Each launch starts its own session, so a whole session belongs to one launch.
        sessions = {stat.session for stat in young if stat.pid in pids} - {os.getsid(0)}
        pids |= {stat.pid for stat in young if stat.session in sessions}
        while not self.is_template and (
            children := {s.pid for s in young if s.parent in pids} - pids
        ):
            pids |= children
        return [stat for stat in young if stat.pid in pids and stat.alive]

    def _in_cgroups(self) -> set[int]:
        try:
            lists = [Path(cgroup, "cgroup.procs").read_text() for cgroup in self.cgroups]
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):  # removed, before or in the read
                raise
            return set()
        return {int(pid) for text in lists for pid in text.split()}

    def _first(self) -> Stat | None:
        """The first process of its namespace."""
        among = filter(None, [read_stat(self.first)]) if self.first else all_processes()
        return next((one for one in among if self._is_marked(one.pid, FIRST_OF)), None)

    def _is_marked(self, pid: int, variable: str = MARKER_VARIABLE) -> bool:
        try:
            environment = Path(f"/proc/{pid}/environ").read_bytes()
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            return False
        return f"{variable}={self.marker}".encode() in environment.split(b"\0")


def read_stat(pid: int) -> Stat | None:
    try:
        line = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    fields = line.rpartition(b")")[2].split()  # the name before it may hold anything
    state, parent, session, threads, started = (fields[i] for i in (0, 1, 3, 17, 19))
    alive = state not in b"ZX" or int(threads) > 1
    handles = bool(int(fields[31]) >> signal.SIGTERM - 1 & 1)
    return Stat(pid, int(parent), int(session), int(started), alive, int(fields[49]), handles)


def pid_inside(pid: int) -> int:
    """A process's id as its own namespace has it. Raises OSError."""
    status = Path(f"/proc/{pid}/status").read_bytes()
    return int(status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()[-1])


def all_processes() -> Iterator[Stat]:
    for entry in os.scandir("/proc"):
        if entry.name.isdecimal() and (stat := read_stat(int(entry.name))):
            yield stat


def send_signal(process: Stat, number: int) -> bool:
    """Returns whether the process was alive."""
    with suppress(ProcessLookupError), ExitStack() as opened:
        handle, now = _open(process, opened)
        if number != signal.SIGTERM or now.handles_sigterm or not process.handles_sigterm:
            pidfd_send_signal(handle, number)
        return now.alive
    return False


async def _until_one_exits(processes: Iterable[Stat]) -> None:
    with suppress(ProcessLookupError), ExitStack() as opened:
        handles = [_open(process, opened)[0] for process in processes]
        await until_readable(*handles)


def _open(process: Stat, opened: ExitStack) -> tuple[int, Stat]:
    """Open a pidfd, and return it with the process's present state. Raises ProcessLookupError."""
    opened.callback(os.close, handle := pidfd_open(process.pid))
    # The handle is only ours if the pid was not reused before it was opened.
    if (now := read_stat(process.pid)) is None or now.identity != process.identity:
        raise ProcessLookupError
    return handle, now


async def until_readable(*handles: int) -> None:
    """Wait until any of these descriptors is readable. A pidfd is once its process exits."""
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    try:
        for handle in handles:
            loop.add_reader(handle, readable.set)
        await readable.wait()
    finally:
        for handle in handles:
            loop.remove_reader(handle)


def memory_by_owner(
    launches: Sequence[tuple[ProcessTree, str]], wanted: Collection[str]
) -> dict[str, int]:
    """Each wanted owner's bytes, with shared pages divided among their users. This blocks."""
    sizes: Counter[str] = Counter()
    theirs = [(tree, owner) for tree, owner in launches if owner in wanted]
    if all(tree.is_listed for tree, _ in theirs):
        for tree, owner in theirs:
            sizes[owner] += sum(map(proportional_size, tree.known_pids()))
        return dict(sizes)
    found = {tree.leader: owner for tree, owner in launches}
    for stat in sorted(all_processes(), key=lambda stat: (stat.started, stat.pid)):
        if owner := found.get(stat.session) or found.get(stat.parent, ""):
            found[stat.pid] = owner
            if owner in wanted:
                sizes[owner] += proportional_size(stat.pid)
    return dict(sizes)


def proportional_size(pid: int) -> int:
    try:
        match = _PSS.search(Path(f"/proc/{pid}/smaps_rollup").read_bytes())
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return 0
    return int(match[1]) * 1024 if match else 0


class LaunchRecords:
    """A file for each live launch, from which the next box finds what a dead one left."""

    def __init__(self, directory: Path, timeout: float) -> None:
        make_directory(directory)
        self._directory = directory
        self.timeout = timeout  # between SIGTERM and SIGKILL
        # Records from before a reboot, or in a copy of the directory, name others' processes.
        self._owner = place_of(directory)

    def note(self, tree: ProcessTree) -> None:
        with (self._directory / tree.marker).open("a") as file:
            file.write(json.dumps({"owner": self._owner, "family": asdict(tree)}) + "\n")

    def remove(self, tree: ProcessTree) -> None:
        for cgroup in map(Path, tree.cgroups):
            remove_if_empty(cgroup)
            if cgroup.name == tree.marker:  # then it lies in its group's
                remove_if_empty(cgroup.parent)
        (self._directory / tree.marker).unlink(missing_ok=True)

    async def stop_leftovers(self) -> None:
        entries = list(self._directory.iterdir())
        trees = list(filter(None, map(self._read, entries)))
        for tree in filter(lambda tree: tree.leader, trees):  # a spare has none
            log.warning("stopping what the last box left running (launch %s)", tree.marker)
        await asyncio.gather(*(tree.end(self.timeout) for tree in trees))
        for tree in trees:  # only now, as a template's children are in its namespace
            await tree.end_namespace()
            self.remove(tree)
        for entry in entries:
            entry.unlink(missing_ok=True)

    def _read(self, entry: Path) -> ProcessTree | None:
        notes = []
        with suppress(FileNotFoundError):  # the box or its watchdog has removed it meanwhile
            notes = [json.loads(line) for line in entry.read_bytes().split(b"\n")[:-1]]
        is_ours = notes and notes[-1]["owner"] == self._owner
        return ProcessTree(**notes[-1]["family"]) if is_ours else None
