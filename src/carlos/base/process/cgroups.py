"""Limits on memory, processes and the processor, in cgroups below the box's own.

Each group of launches has one, which is how groups share the processor evenly. Within it each
launch has its own.
"""

import os
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from carlos.base.sandbox.mounts import write
from carlos.model.sizes import format_size

_CONTROLLERS = ("memory", "pids", "cpu")
_PERIOD = 100_000  # microseconds


class Limits(NamedTuple):
    memory: int | None = None
    processes: int | None = None  # threads count too
    group_memory: int | None = None
    group_cores: float | None = None

    def at_most(self, other: "Limits") -> "Limits":
        return Limits._make(
            min(filter(None, pair), default=None) for pair in zip(self, other, strict=True)
        )


NO_LIMITS = Limits()


@dataclass(frozen=True)
class Cgroup:
    group: str
    directories: dict[str, Path]  # by controller; in version 2 they are one
    limits: Limits
    is_unified: bool

    @property
    def entrances(self) -> list[str]:
        # Moving one thread takes no global lock, and a fresh fork has only one.
        name = "cgroup.procs" if self.is_unified else "tasks"
        return [str(directory / name) for directory in set(self.directories.values())]

    def create(self) -> None:
        for directory in set(self.directories.values()):
            directory.mkdir(parents=True, exist_ok=True)
        if self.is_unified and (below := sorted(self.directories.keys() - {"cpu"})):
            switches = " ".join(f"+{name}" for name in below)
            self._set(below[0], "../cgroup.subtree_control", switches)
        memory, processes, group_memory, cores = self.limits
        self._set("pids", "pids.max", processes)
        most = "memory.max" if self.is_unified else "memory.limit_in_bytes"
        self._set("memory", f"../{most}", group_memory)
        self._set("memory", most, memory)
        with suppress(FileNotFoundError, PermissionError):  # the kernel does not count swap
            if self.is_unified:
                self._set("memory", "memory.swap.max", memory and "0")
            else:
                self._set("memory", "memory.memsw.limit_in_bytes", memory)
        quota = "../cpu.max" if self.is_unified else "../cpu.cfs_quota_us"
        self._set("cpu", quota, cores and round(cores * _PERIOD))

    def _set(self, controller: str, file: str, value: object) -> None:
        if value and controller in self.directories:
            write(f"{self.directories[controller]}/{file}", str(value))

    def take_in(self, pid: int) -> None:
        for entrance in self.entrances:
            Path(entrance).write_text(str(pid))

    def resident(self) -> int | None:
        """The bytes of its own memory that are not in swap, if it has a cgroup that counts them."""
        if "memory" not in self.directories:
            return None
        return self._count("memory", "memory.stat", "anon" if self.is_unified else "rss")

    def page_out(self) -> bool:
        """Move its memory to swap. Returns whether there is any swap. This blocks."""
        if not has_swap():
            return False
        place = self.directories["memory"]
        with suppress(OSError), ExitStack() as restoring:  # the kernel fails if any is left
            if not self.is_unified:
                (place / "memory.force_empty").write_text("0")
                return True
            if self.limits.memory:
                restoring.callback((place / "memory.swap.max").write_text, "0")
                (place / "memory.swap.max").write_text(str(self.limits.memory))
            (place / "memory.reclaim").write_text((place / "memory.current").read_text())
        return True

    def breach(self) -> str | None:
        memory_events = "memory.events" if self.is_unified else "memory.oom_control"
        if self.limits.memory and self._count("memory", memory_events, "oom_kill"):
            return f"went past its memory limit of {format_size(self.limits.memory or 0)}"
        if self._count("pids", "pids.events", "max"):
            return f"went past its limit of {self.limits.processes} processes and threads"
        return None

    def _count(self, controller: str, file: str, name: str) -> int:
        with suppress(KeyError, OSError):
            text = (self.directories[controller] / file).read_text()
            return sum(map(int, re.findall(rf"^{name} (\d+)$", text, re.MULTILINE)))
        return 0


NO_CGROUP = Cgroup("", {}, NO_LIMITS, is_unified=False)


@dataclass(frozen=True)
class Cgroups:
    homes: dict[str, Path] = field(default_factory=dict)  # of the controllers that the box may use
    is_unified: bool = False

    @classmethod
    def claim(cls) -> "Cgroups":
        """Find the cgroups that the box may use.

        Call this before it has any child, because version 2 needs the cgroup to itself.
        """
        own = _own_cgroups()
        separate = {name: own[name] for name in _CONTROLLERS if name in own}
        if separate or "" not in own:
            return cls({name: home for name, home in separate.items() if os.access(home, os.W_OK)})
        home = own[""]
        with suppress(OSError):
            if home.name == "box":  # the process that a reload has replaced claimed the parent
                enabled = (home.parent / "cgroup.subtree_control").read_text().split()
                return cls(dict.fromkeys({*enabled} & {*_CONTROLLERS}, home.parent), True)
            usable = {*(home / "cgroup.controllers").read_text().split()} & {*_CONTROLLERS}
            if usable and (home / "cgroup.procs").read_text().split() == [str(os.getpid())]:
                (home / "box").mkdir(exist_ok=True)  # a cgroup with limits below it must be empty
                (home / "box" / "cgroup.procs").write_text("0")
                (home / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in usable))
                return cls(dict.fromkeys(usable, home), is_unified=True)
        return cls()

    def plan(self, group: str, marker: str, limits: Limits, may_page_out: bool = False) -> Cgroup:
        wanted = {
            "memory": limits.memory or limits.group_memory or (may_page_out and has_swap()),
            "pids": limits.processes,
            "cpu": limits != NO_LIMITS,
        }
        homes = {name: home for name, home in self.homes.items() if wanted[name]}
        places = {name: home / f"carlos-{group}" / marker for name, home in homes.items()}
        return Cgroup(group, places, limits, self.is_unified)


def has_swap() -> bool:
    swaps = Path("/proc/swaps")
    return swaps.exists() and swaps.read_text().count("\n") > 1


def _own_cgroups() -> dict[str, Path]:
    """This process's cgroups by controller. That of version 2 has the empty name."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    paths = {name: Path(path) for _, names, path in lines for name in names.split(",")}
    found = {}
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, source = line.partition(" - ")
        (root, point), kind, options = mount.split()[3:5], source.split()[0], source.split()[-1]
        for name in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, ()):
            if name in paths and paths[name].is_relative_to(root):
                found[name] = point / paths[name].relative_to(root)
    return found
