"""The one place where members' code is started."""

import asyncio
import os
from collections.abc import Awaitable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from carlos.base.files import new_id
from carlos.base.process.cgroups import NO_LIMITS, Cgroups, Limits
from carlos.base.process.child import Child, PlainSpawner, Spawner, Stdio
from carlos.base.process.interface import StartFailed
from carlos.base.process.isolation import Access, Isolation
from carlos.base.process.output import Output, Sink
from carlos.base.process.tree import LaunchRecords, ProcessTree, memory_by_owner
from carlos.base.sandbox.running import SHELL
from carlos.base.sandbox.spawner import Order
from carlos.base.sandbox.template import MARKER_VARIABLE
from carlos.base.tasks import Tasks


@dataclass(frozen=True, repr=False)
class Environment:
    variables: Mapping[str, str]
    secrets: Collection[str] = ()  # the values to take out of the output


@dataclass(frozen=True)
class Launch:
    command: Sequence[str | Path]
    directory: Path
    environment: Environment
    output: Sink
    access: Access | None = field(default_factory=Access)  # None: the box's own, and not confined
    limits: Limits = NO_LIMITS
    owner: str = ""  # whose memory it counts as
    stdio: Stdio | None = None  # descriptors to use in place of `output`
    stdin: int | None = None
    template: Spawner | None = None  # to fork it from
    spare: Child | None = None  # one that has been forked from it already
    is_template: bool = False
    is_limited: bool = True
    may_page_out: bool = False
    prepared: Awaitable[None] | None = None  # a child of a template waits for this


@dataclass(frozen=True)
class Confinement:
    isolation: Isolation | None = None
    cgroups: Cgroups = field(default_factory=Cgroups)
    limits: Limits = NO_LIMITS  # the operator's, for every launch

    def gaps(self) -> list[str]:
        """What this machine cannot enforce."""
        gaps = self.isolation.gaps() if self.isolation else ["isolation"]
        limits = {"memory": "memory limits", "pids": "process limits"}
        return gaps + [words for name, words in limits.items() if name not in self.cgroups.homes]


def in_shell(line: str) -> list[str]:
    return [SHELL, "-c", line]


class Launcher:
    def __init__(self, launch_records: LaunchRecords, confinement: Confinement) -> None:
        self.launch_records = launch_records
        self.confinement = confinement
        self._spawner = PlainSpawner()
        self._abandoned = Tasks()
        self._owners: dict[Child, str] = {}

    def fork(self, launch: Launch) -> Child:
        """Fork a child with this launch's spawner and limits. It waits for its command."""
        marker, confinement = new_id(), self.confinement
        cgroup = confinement.cgroups.plan(marker, self.limits_for(launch), launch.may_page_out)
        cgroups = [str(path) for path in cgroup.directories.values()]
        tree = ProcessTree(marker, cgroups=cgroups, is_template=launch.is_template)
        try:
            self.launch_records.note(tree)
            cgroup.create()
            return Child(
                launch.template or self._living_spawner(), tree, cgroup, self.launch_records
            )
        except OSError as error:
            self.launch_records.remove(tree)
            raise StartFailed(f"the release could not be started: {error}") from error

    def launch(self, launch: Launch) -> Child:
        """Start a process without waiting for it.

        A program that cannot be started says so in its output, and exits.
        """
        child = launch.spare or self.fork(launch)
        isolation = self.confinement.isolation
        sandbox = None
        if isolation and launch.access:  # what Landlock confines cannot mount
            sandbox = isolation.sandbox(launch.access, may_mount=launch.template is None)
        order = Order(
            command=[str(part) for part in launch.command],
            directory=str(launch.directory),
            environment={**launch.environment.variables, MARKER_VARIABLE: child.tree.marker},
            cgroups=[] if launch.template else child.cgroup.entrances,
            sandbox=sandbox,
        )
        try:
            with ExitStack() as theirs:
                nothing = theirs.enter_context(Path(os.devnull).open("rb")).fileno()
                reading, writing = os.pipe()
                theirs.callback(os.close, writing)
                output = Output(reading, launch.output, launch.environment.secrets)
                stdio = launch.stdio or (launch.stdin or nothing, writing, writing)
                child.begin(order, stdio, output, launch.prepared)
        except OSError as error:
            self._abandoned.spawn(child.stop(), "abandoning a launch")
            raise StartFailed(f"the release could not be started: {error}") from error
        self._owners[child], child.on_stopped = launch.owner, self._owners.pop
        return child

    def limits_for(self, launch: Launch) -> Limits:
        return (
            self.confinement.limits.at_most(launch.limits)
            if launch.access and launch.is_limited
            else NO_LIMITS
        )

    def busy_spawners(self) -> set[Spawner]:
        return {child.spawner for child in self._owners}

    def groups_of(self, owner: str) -> list[int]:
        """The process groups of an owner's launches, but for frozen ones, which must stay so."""
        own = (child for child, its in self._owners.items() if its == owner)
        return [one.tree.leader for one in own if one.tree.leader and one.is_running.is_set()]

    async def memory(self, owners: Collection[str]) -> dict[str, int]:
        leaders = {
            child.tree.leader: owner for child, owner in self._owners.items() if child.tree.leader
        }
        return await asyncio.to_thread(memory_by_owner, leaders, owners) if owners else {}

    async def kill_all(self) -> None:
        await asyncio.gather(*(child.tree.end(0) for child in list(self._owners)))

    def close(self) -> None:
        self._spawner.close()

    def _living_spawner(self) -> PlainSpawner:
        if self._spawner.has_died:
            self._spawner.close()
            self._spawner = PlainSpawner()
        return self._spawner
