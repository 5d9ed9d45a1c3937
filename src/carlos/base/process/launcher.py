"""The one place where members' code is started."""

import asyncio
import os
from collections.abc import Awaitable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from carlos.base.files import new_id
from carlos.base.process.cgroups import NO_LIMITS, Limits
from carlos.base.process.child import Child, PlainSpawner, Spawner, Stdio, running_groups
from carlos.base.process.confinement import Confinement
from carlos.base.process.disk_watch import DiskWatch
from carlos.base.process.group import Group
from carlos.base.process.interface import StartFailed
from carlos.base.process.isolation import Access
from carlos.base.process.networks import Account, Network
from carlos.base.process.output import Output, Sink
from carlos.base.process.pausing import pause, resume
from carlos.base.process.tree import LaunchRecords, ProcessTree, memory_by_owner
from carlos.base.sandbox.running import SHELL
from carlos.base.sandbox.spawner import Order, Sandbox
from carlos.base.sandbox.template import MARKER_VARIABLE
from carlos.base.tasks import Tasks

AFTER_A_WAKE = 0.02  # seconds until the next spare is made, so that the visitor goes first


@dataclass(frozen=True, repr=False)
class Environment:
    variables: Mapping[str, str]
    secrets: Collection[str] = ()  # the values to take out of the output


class Spare(NamedTuple):
    """A child that has been forked ahead of its launch."""

    child: Child
    network: Network | None = None  # a template's child has its own from the fork

    async def stop(self) -> None:
        await self.child.stop()
        if self.network:
            await self.network.close()


@dataclass(frozen=True)
class Launch:
    command: Sequence[str | Path]
    directory: Path
    environment: Environment
    output: Sink
    access: Access | None = field(default_factory=Access)  # None: the box's own, and not confined
    limits: Limits = NO_LIMITS
    disk: int | None = None  # the most for its owner's files
    owner: str = ""  # whose memory it counts as
    account: Account | None = None  # whose network it is in; None: it has none
    group: Group | None = None  # None: one of its own
    stdio: Stdio | None = None  # descriptors to use in place of `output`
    stdin: int | None = None
    template: Spawner | None = None  # to fork it from
    spare: Spare | None = None  # one that has been forked from it already
    is_template: bool = False
    is_limited: bool = True
    may_page_out: bool = False
    prepared: Awaitable[None] | None = None  # a child of a template waits for this


def in_shell(line: str) -> list[str]:
    return [SHELL, "-c", line]


class Launcher:
    def __init__(self, launch_records: LaunchRecords, confinement: Confinement) -> None:
        self.launch_records = launch_records
        self.confinement = confinement
        self._spawner = PlainSpawner()
        self.disk_watch = DiskWatch()
        self._abandoned = Tasks()
        self._owners: dict[Child, str] = {}
        self._spare: Child | None = None
        self._making_spares = Tasks()

    def keep_spares(self, account: Account) -> None:
        """Have a child and a network ready for the next wake, of which they would be half."""

        async def make() -> None:
            await asyncio.sleep(AFTER_A_WAKE)
            if self.confinement.networks:
                self.confinement.networks.keep_spare(account)
            if self._spare is None:
                child = self._fork(None, is_confined=True)
                # An app's own limits can only tighten the operator's, so they can be added later.
                self._spare = self._limit(child, None, self.confinement.limits)

        if self.confinement.isolation:
            self._making_spares.spawn(make(), "forking ahead")

    def fork_from_template(self, launch: Launch) -> Spare:
        """A child of the launch's template, with its limits and its network."""
        child, networks = self._child_for(launch), self.confinement.networks
        if networks and launch.account:
            with self._abandoning(child):
                return Spare(child, networks.open(launch.account, adopting=child.pid))
        return Spare(child)

    def suits(self, spare: Spare, launch: Launch) -> bool:
        (child, network), networks = spare, self.confinement.networks
        if child.exited.done() or child.cgroup.limits != self._limits_for(launch):
            return False
        if networks and network and launch.account:
            return networks.is_usable(network, launch.account)
        return True

    def launch(self, launch: Launch) -> Child:
        """Start a process without waiting for it.

        A program that cannot be started says so in its output, and exits.
        """
        child = launch.spare.child if launch.spare else self._child_for(launch)
        group = launch.group or Group()
        group.launches, group.cgroup = group.launches + 1, child.cgroup.group
        writer = launch.owner or str(launch.directory)
        self._owners[child], child.on_stopped = launch.owner, partial(self._forget, group, writer)
        if launch.access and launch.access.write and launch.is_limited:
            self.disk_watch.add(writer, child, launch.access.write, launch.disk)
        order = Order(
            command=[str(part) for part in launch.command],
            directory=str(launch.directory),
            environment={**launch.environment.variables, MARKER_VARIABLE: child.tree.marker},
            cgroups=[] if launch.template else child.cgroup.entrances,
            sandbox=self._sandbox(launch),
        )
        with self._abandoning(child):
            network = self._network(launch, group, child)
            with ExitStack() as theirs:
                nothing = theirs.enter_context(Path(os.devnull).open("rb")).fileno()
                reading, writing = os.pipe()
                theirs.callback(os.close, writing)
                output = Output(reading, launch.output, launch.environment.secrets)
                stdio = launch.stdio or (launch.stdin or nothing, writing, writing)
                child.begin(order, stdio, output, launch.prepared, network)
        return child

    def busy_spawners(self) -> set[Spawner]:
        return {child.spawner for child in self._owners}

    def groups_of(self, owner: str) -> list[int]:
        return running_groups(child for child, its in self._owners.items() if its == owner)

    def end_pauses(self, owner: str) -> None:
        """Undo what a job has done: it may have died in a pause, or ended one after a freeze."""
        for child, its in self._owners.items():
            if its == owner and child.tree.leader:
                (resume if child.is_running.is_set() else pause)([child.tree.leader])

    async def memory(self, owners: Collection[str]) -> dict[str, int]:
        launches = [
            (child.tree, owner) for child, owner in self._owners.items() if child.tree.leader
        ]
        return await asyncio.to_thread(memory_by_owner, launches, owners) if owners else {}

    async def kill_all(self) -> None:
        await asyncio.gather(*(child.tree.end(0) for child in list(self._owners)))

    async def end_spares_and_gateways(self) -> None:
        """Call this once nothing that was launched is left."""
        await self._making_spares.cancel()
        self._drop_spare()
        await self._abandoned.join()
        if self.confinement.networks:
            await self.confinement.networks.close_gateways()

    def close(self) -> None:
        self._spawner.close()
        if self.confinement.networks:
            self.confinement.networks.close()

    def _child_for(self, launch: Launch) -> Child:
        """A child with this launch's spawner and limits. It waits for its command."""
        is_confined = bool(self.confinement.isolation and launch.access)
        is_a_wake = launch.is_limited and launch.group and not launch.group.launches
        if self._spare and (self._spare.exited.done() or self._spawner.has_died):
            self._drop_spare()
        if self._spare and is_confined and is_a_wake and not launch.template:
            child, self._spare = self._spare, None
        else:
            child = self._fork(
                launch.template, is_confined=is_confined, is_template=launch.is_template
            )
        child.start()
        group = launch.group.cgroup if launch.group else None
        return self._limit(child, group, self._limits_for(launch), may_page_out=launch.may_page_out)

    def _limit(
        self, child: Child, group: str | None, limits: Limits, *, may_page_out: bool = False
    ) -> Child:
        marker = child.tree.marker
        cgroup = self.confinement.cgroups.plan(group or marker, marker, limits, may_page_out)
        if cgroup != child.cgroup:
            with self._abandoning(child):
                child.limit_to(cgroup)
        return child

    @contextmanager
    def _abandoning(self, child: Child) -> Iterator[None]:
        """Turn an OSError into StartFailed, and stop the child that it leaves without a launch."""
        try:
            yield
        except OSError as error:
            self._abandoned.spawn(child.stop(), "abandoning a launch")
            raise _not_started(error) from error

    def _fork(
        self, template: Spawner | None, *, is_confined: bool, is_template: bool = False
    ) -> Child:
        networks = self.confinement.networks
        isolation = self.confinement.isolation if is_confined and not template else None
        tree = ProcessTree(
            new_id(),
            is_template=is_template,
            has_namespace=bool(isolation and isolation.has_own_processes),
            is_confined=is_confined,
        )
        users = networks.users if isolation and networks else None
        try:
            self.launch_records.note(tree)
            return Child(template or self._living_spawner(), tree, self.launch_records, users)
        except OSError as error:
            self.launch_records.remove(tree)
            raise _not_started(error) from error

    def _drop_spare(self) -> None:
        if self._spare:
            self._abandoned.spawn(self._spare.stop(), "ending a spare process")
        self._spare = None

    def _limits_for(self, launch: Launch) -> Limits:
        return (
            self.confinement.limits.at_most(launch.limits)
            if launch.access and launch.is_limited
            else NO_LIMITS
        )

    def _sandbox(self, launch: Launch) -> Sandbox | None:
        isolation, networks = self.confinement.isolation, self.confinement.networks
        if not (isolation and launch.access):
            return None
        return isolation.sandbox(
            replace(launch.access, ports=None) if networks else launch.access,
            may_mount=launch.template is None,  # what Landlock confines cannot mount
            is_offline=bool(networks) and launch.account is None,
        )

    def _network(self, launch: Launch, group: Group, child: Child) -> Network | None:
        if not (self.confinement.networks and launch.access and launch.account):
            return None
        if group.network is None:
            made_ahead = launch.spare and launch.spare.network
            group.network = made_ahead or self.confinement.networks.open(launch.account)
            group.network.keep_ports(launch.access.ports or ())
        group.network.watch_listeners(child.is_running)
        return group.network

    async def _forget(self, group: Group, writer: str, child: Child) -> None:
        del self._owners[child]
        self.disk_watch.remove(writer, child)
        await group.leave()

    def _living_spawner(self) -> PlainSpawner:
        if self._spawner.has_died:
            self._spawner.close()
            self._spawner = PlainSpawner()
        return self._spawner


def _not_started(error: OSError) -> StartFailed:
    return StartFailed(f"the release could not be started: {error}")
