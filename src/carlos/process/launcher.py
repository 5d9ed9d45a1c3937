"""The one place where members' code is started."""

import asyncio
import os
from collections.abc import Awaitable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from carlos.process.cgroups import NO_LIMITS, Cgroups, Limits
from carlos.process.child import Child
from carlos.process.family import Family
from carlos.process.interface import StartFailed
from carlos.process.isolation import Access, Isolation
from carlos.process.ledger import Ledger
from carlos.process.memory import memory_by_owner
from carlos.process.output import Output, Sink
from carlos.process.spawning import PlainSpawner, Spawner, Stdio
from carlos.sandbox.running import SHELL
from carlos.sandbox.spawner import Order
from carlos.sandbox.template import MARKER_VARIABLE
from carlos.system.files import new_id
from carlos.system.tasks import Tasks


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
    def __init__(self, ledger: Ledger, confinement: Confinement) -> None:
        self.ledger = ledger
        self.confinement = confinement
        self._spawner = PlainSpawner()
        self._abandoned = Tasks()
        self._owners: dict[Child, str] = {}

    def fork(self, spec: Launch) -> Child:
        """A child for a launch with this one's spawner and limits."""
        marker, confinement = new_id(), self.confinement
        cgroup = confinement.cgroups.plan(marker, self.limits_for(spec))
        cgroups = [str(path) for path in cgroup.directories.values()]
        family = Family(marker, cgroups=cgroups, is_template=spec.is_template)
        try:
            self.ledger.note(family)
            cgroup.create()
            return Child(spec.template or self._living_spawner(), family, cgroup, self.ledger)
        except OSError as error:
            self.ledger.strike(family)
            raise StartFailed(f"the release could not be started: {error}") from error

    def launch(self, spec: Launch) -> Child:
        """Returns before the fork. A program that cannot be started says so, and exits."""
        child, isolation, sandbox = spec.spare or self.fork(spec), self.confinement.isolation, None
        if isolation and spec.access:  # what Landlock confines cannot mount
            sandbox = isolation.sandbox(spec.access, may_mount=spec.template is None)
        order = Order(
            command=[str(part) for part in spec.command],
            directory=str(spec.directory),
            environment={**spec.environment.variables, MARKER_VARIABLE: child.family.marker},
            cgroups=[] if spec.template else child.cgroup.entrances,
            sandbox=sandbox,
        )
        try:
            with ExitStack() as theirs:
                nothing = theirs.enter_context(Path(os.devnull).open("rb")).fileno()
                reading, writing = os.pipe()
                theirs.callback(os.close, writing)
                output = Output(reading, spec.output, spec.environment.secrets)
                stdio = spec.stdio or (spec.stdin or nothing, writing, writing)
                child.begin(order, stdio, output, spec.prepared)
        except OSError as error:
            self._abandoned.spawn(child.stop(), "abandoning a launch")
            raise StartFailed(f"the release could not be started: {error}") from error
        self._owners[child], child.on_stopped = spec.owner, self._owners.pop
        return child

    def limits_for(self, spec: Launch) -> Limits:
        return (
            self.confinement.limits.at_most(spec.limits)
            if spec.access and spec.is_limited
            else NO_LIMITS
        )

    def busy_spawners(self) -> set[Spawner]:
        return {child.spawner for child in self._owners}

    async def memory(self, owners: Collection[str]) -> dict[str, int]:
        leaders = {
            child.family.leader: owner
            for child, owner in self._owners.items()
            if child.family.leader
        }
        return await asyncio.to_thread(memory_by_owner, leaders, owners) if owners else {}

    def close(self) -> None:
        self._spawner.close()

    def _living_spawner(self) -> PlainSpawner:
        if self._spawner.has_died:
            self._spawner.close()
            self._spawner = PlainSpawner()
        return self._spawner
