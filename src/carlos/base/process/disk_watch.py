"""Stops an instance or a build that passes its disk limit, or grows while the disk is short.

A quota would need root and a file system that has them. So the box looks, and the more often the
less room there is.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from carlos.base.disk import Room, space_taken
from carlos.base.process.child import Child, running_groups
from carlos.base.process.interface import StartFailed
from carlos.base.process.pausing import paused
from carlos.base.tasks import Tasks, Wakeup, repeat
from carlos.model.sizes import format_size

_MOST_BYTES, _MOST_FILES = 4 * 10**9, 400_000  # that are written in a second
_LEAST_GROWTH = 256 * 1024
_URGENT_WITHIN = 3  # seconds. If the disk would be full by then, writers wait to be measured


@dataclass(eq=False)
class _Writer:
    """An instance or a build."""

    name: str
    directories: Sequence[Path]
    limit: int | None = None
    children: set[Child] = field(default_factory=set)

    def measure(self) -> int:
        """This blocks."""
        pids = [pid for child in list(self.children) for pid in child.tree.known_pids()]
        return space_taken(self.directories, pids)

    @property
    def is_running(self) -> bool:
        return any(child.is_running.is_set() for child in self.children)


class _Stopped(NamedTuple):
    directories: Sequence[Path]
    size: int
    short_disk: Path | None = None  # None: it passed its limit
    size_before: int = 0


@dataclass
class _Shortage:
    """What is known of one disk."""

    free: int = 0  # at the last look
    looked_at: float = 0
    urgent_until: float = 0
    free_when_measured: int = 0
    first_sizes: dict[_Writer, int] = field(default_factory=dict)  # since it came near to short


class DiskWatch:
    def __init__(self) -> None:
        self._writers: dict[str, _Writer] = {}
        self._stopped: dict[str, _Stopped] = {}
        self._wakeups: list[Wakeup] = []
        self._ending = Tasks()
        self._limits_due_at = 0.0

    def add(self, name: str, child: Child, directories: Sequence[Path], limit: int | None) -> None:
        writer = self._writers.setdefault(name, _Writer(name, directories))
        writer.children.add(child)
        writer.limit = limit
        for wakeup in self._wakeups:
            wakeup.set()

    def remove(self, name: str, child: Child) -> None:
        if writer := self._writers.get(name):
            writer.children.discard(child)
            if not writer.children:
                del self._writers[name]

    async def require_room(self, name: str, limit: int | None) -> None:
        """Raise StartFailed if it was stopped, and would only go on from there."""
        if (stopped := self._stopped.get(name)) is None:
            return
        size = await asyncio.to_thread(space_taken, stopped.directories)
        self._stopped[name] = stopped._replace(size=size)
        taking = f"its files take {format_size(size)}"
        deleting = "delete some with `carlos run`, or"
        if stopped.short_disk is None and limit and size > limit:
            raise StartFailed(
                f"{taking}, past its disk limit of {format_size(limit)}",
                f"{deleting} raise it with `carlos apps set --disk`",
            )
        is_short = stopped.short_disk and Room.at(stopped.short_disk).is_short
        if is_short and size > stopped.size_before:
            raise StartFailed(f"{taking} and the disk is short", f"{deleting} tell the operator")
        self._stopped.pop(name, None)

    async def run(self, *places: Path) -> None:
        """Watch the limits, and the disks on which these directories lie."""
        disks = {place.stat().st_dev: place for place in places}.values()
        steps = [partial(self._look, disk, _Shortage()) for disk in disks]
        steps.append(partial(self._enforce_limits))
        self._wakeups = [Wakeup() for _ in steps]
        async with asyncio.TaskGroup() as loops:
            for step, wakeup in zip(steps, self._wakeups, strict=True):
                loops.create_task(repeat(step, wakeup, "watching the disk"))

    async def _enforce_limits(self) -> float | None:
        began, limited = time.monotonic(), [one for one in self._writers.values() if one.limit]
        if began < self._limits_due_at:
            return self._limits_due_at - began
        for writer in limited:
            if writer.is_running and (limit := writer.limit):
                size, stopped = (
                    await asyncio.to_thread(writer.measure),
                    self._stopped.get(writer.name),
                )
                # A command may still run on one that was stopped, to delete its files.
                if size > max(limit, stopped.size + _LEAST_GROWTH if stopped else 0):
                    reason = f"went past its disk limit of {format_size(limit)}"
                    self._stop(writer, reason, _Stopped(writer.directories, size))
        self._limits_due_at = began + (pause := max(1, 20 * (time.monotonic() - began)))
        return pause if limited else None

    async def _look(self, disk: Path, known: _Shortage) -> float | None:
        room, now = Room.at(disk), time.monotonic()
        rate = (known.free - room.free) / (now - known.looked_at)
        if rate * _URGENT_WITHIN > room.free:
            known.urgent_until = now + 1  # between two looks, a writer may not have had its turn
        is_urgent = now < known.urgent_until
        known.free, known.looked_at = room.free, now
        growth = _growth_that_counts(room)
        running = [writer for writer in self._writers.values() if writer.is_running]
        has_shrunk = room.is_short and known.free_when_measured - room.free >= growth
        measured = [one for one in running if has_shrunk or one not in known.first_sizes]
        if room.free > 2 * room.kept_back:
            known.first_sizes.clear()
        elif (room.is_short or is_urgent) and measured:
            if measured == running:
                known.free_when_measured = room.free
            if is_urgent:
                with paused(self._groups()):  # and the loop too, where a save would let them go on
                    self._stop_the_growing(_sizes(measured), disk, room, known)
            else:
                sizes = await asyncio.to_thread(_sizes, measured)
                self._stop_the_growing(sizes, disk, room, known)
        known.free_when_measured = max(known.free_when_measured, room.free)
        ahead = max(room.free - 2 * room.kept_back, growth)
        soonest = 0.002 if is_urgent else 0.01
        fastest = max(_MOST_BYTES, _MOST_FILES * room.per_inode)
        return min(max(ahead / fastest, soonest), 5) if self._writers else None

    def _stop_the_growing(
        self, sizes: dict[_Writer, int], disk: Path, room: Room, known: _Shortage
    ) -> None:
        earlier = {one: size for one, size in known.first_sizes.items() if one.children}
        known.first_sizes = before = sizes | earlier
        writer = max(sizes, key=lambda one: sizes[one] - before[one])
        enough = room.as_space_taken(_growth_that_counts(room) // 2)
        if room.is_short and sizes[writer] - before[writer] >= enough:
            reason = (
                f"was stopped, as it grew to {format_size(sizes[writer])} while the disk had "
                f"only {format_size(room.free)} free"
            )
            stopped = _Stopped(writer.directories, sizes[writer], disk, before[writer])
            self._stop(writer, reason, stopped)

    def _stop(self, writer: _Writer, reason: str, stopped: _Stopped) -> None:
        self._stopped[writer.name] = stopped
        for child in writer.children:
            self._ending.spawn(child.end_for(reason), "stopping what fills the disk")

    def _groups(self) -> list[int]:
        return running_groups(one for writer in self._writers.values() for one in writer.children)


def _sizes(writers: list[_Writer]) -> dict[_Writer, int]:
    """This blocks."""
    return {writer: writer.measure() for writer in writers}


def _growth_that_counts(room: Room) -> int:
    return max(room.free // 16, _LEAST_GROWTH)
