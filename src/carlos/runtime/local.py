"""The runtime of a real box."""

import asyncio
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import NoReturn

from carlos.base import files
from carlos.base.jobs import Jobs
from carlos.base.layout import InstancePaths
from carlos.base.process.attached import Attached, Terminal
from carlos.base.process.interface import Process
from carlos.base.process.launcher import Launch, Launcher, in_shell
from carlos.base.process.output import Sink
from carlos.base.process.server import FixedPorts, Place, Server, SocketServer
from carlos.base.tasks import cancel
from carlos.model.addresses import Site
from carlos.model.checks import Check
from carlos.model.records import App, InstanceRecord, Plan, Release
from carlos.model.run_spec import RunSpec
from carlos.model.timeouts import Timeouts
from carlos.model.timers import Timer
from carlos.model.warmth import TemplateStatus
from carlos.runtime import examination
from carlos.runtime.control_socket import ControlSockets, Holds
from carlos.runtime.folders import Folders
from carlos.runtime.launches import Launches, release_of
from carlos.runtime.ports import Ports
from carlos.runtime.releases.builder import Builder
from carlos.runtime.releases.local import LocalReleases
from carlos.runtime.templates import Templates

_NAMES_ITS_PLACE = re.compile(r"\$\{?(PORT|CARLOS_SOCKET)\b")
_PORT_APPEARS_WITHIN = Timeouts().ready - 3


@dataclass
class LocalRuntime:
    site: Site
    launches: Launches
    launcher: Launcher
    templates: Templates
    local_releases: LocalReleases
    builder: Builder
    control: ControlSockets
    folders: Folders
    ports: Ports
    _fixed_ports: dict[str, FixedPorts] = field(default_factory=dict)  # by app
    _starts: "count[int]" = field(default_factory=lambda: count(1))

    @property
    def limits_memory(self) -> bool:
        return "memory" in self.launcher.confinement.cgroups.homes

    @property
    def limits_cpu(self) -> bool:
        return "cpu" in self.launcher.confinement.cgroups.homes

    def require_isolation(self, because: str) -> None:
        self.launcher.confinement.require_whole(because)

    async def run(self) -> NoReturn:
        disks = self.launches.layout.root, self.launches.sockets
        watching = asyncio.create_task(self.launcher.disk_watch.run(*disks))
        try:
            await self.templates.run()
        finally:
            await cancel(watching)
            await self.launcher.end_spares_and_gateways()

    def note_operator(self, account_id: str) -> None:
        self.launches.environments.operator_id = account_id

    async def build(self, app: App, release: Release, earlier: Sequence[Plan]) -> Release:
        return await self.builder.build(app, release, earlier)

    async def prepare(self, spec: RunSpec) -> None:
        await self.provide(spec.app, release_of(spec))

    async def provide(self, app: App, release: Release) -> None:
        await self.local_releases.provide(release)
        if release.is_directory and not await self.builder.is_built(release):
            await self.builder.build(app, release)

    async def supersede(self, spec: RunSpec, previous: Release) -> None:
        if (release := release_of(spec)).is_directory:
            await self.builder.make_newer(release, previous)

    async def open(self, spec: RunSpec, holds: Holds) -> None:
        launches = self.launches
        sockets = launches.socket_directory(spec.instance)
        await asyncio.to_thread(_make_homes, launches.paths(spec), sockets)
        token = launches.environments.token(spec)
        await self.control.open(spec.instance, launches.control_socket(spec), token, holds)

    async def provide_folder(self, spec: RunSpec) -> None:
        await self.folders.provide(spec)

    async def require_room(self, spec: RunSpec) -> None:
        await self.launcher.disk_watch.require_room(spec.instance.id, spec.app.disk)

    def start_migration(self, spec: RunSpec) -> Process:
        place = self._new_place(spec, None)
        return self.launcher.launch(self.launches.of_role(spec, "release", place))

    def start_server(self, spec: RunSpec, *, may_be_warm: bool) -> Server:
        def choose(place: Place) -> tuple[Launch, str]:
            launch = plain = self.launches.of_role(spec, "web", place)
            if may_be_warm and spec.app.warm:
                launch = self.templates.choose_launch(spec, plain, self._for_template(spec))
            return launch, "plain" if launch is plain else "warm" if launch.template else "watched"

        return self._start_at_a_new_place(spec, choose)

    def start_stand_in(self, spec: RunSpec) -> Server:
        def choose(place: Place) -> tuple[Launch, str]:
            command = in_shell("PATH=/usr/bin:/bin exec sleep infinity")
            return self.launches.of_command(spec, command, "run", place), "plain"

        return self._start_at_a_new_place(spec, choose)

    def note_ready(self, spec: RunSpec, server: Server, failed: Server | None) -> None:
        if server.kind != "warm":
            self.launcher.keep_spares(self.launches.environments.account_of(spec.app))
        if not spec.app.warm:
            return
        release = release_of(spec)
        if failed and (output := failed.process.last_output()):
            why = f"a {failed.kind} start failed where a plain one worked"
            self.templates.give_up(release, f"{why}: {output.splitlines()[-1][:200]}")
        elif failed:
            self.templates.discard(release)
        self.templates.note_ready(release, server.place, self._for_template(spec))

    async def template_of(self, app: App) -> TemplateStatus:
        return await self.templates.status(app.release_id or "")

    def forget_templates(self, app_id: str) -> None:
        self.templates.forget(app_id)

    def start_sidecar(self, spec: RunSpec, server: Server, name: str) -> Process:
        return self.launcher.launch(self.launches.of_role(spec, name, server.place))

    def start_scheduled(self, spec: RunSpec, server: Server, timer: Timer, hear: Sink) -> Process:
        return self.launcher.launch(self.launches.of_timer(spec, timer, server.place, hear))

    def start_command(
        self, spec: RunSpec, server: Server, arguments: Sequence[str], stdin: bytes | Terminal
    ) -> Attached:
        release = release_of(spec)
        if arguments[0] == "app" and not release.is_directory:
            executable = self.launches.layout.executable(release.app_id, release.id)
            arguments = [str(executable), *arguments[1:]]
        # Through a shell for its "not found" and its status 127. The arguments stay as they are.
        command = [*in_shell('exec "$@"'), "run", *arguments]
        if line := (release.procfile or {}).get(arguments[0]):
            command = [*in_shell(line + ' "$@"' * (len(arguments) > 1)), *arguments]
        launch = self.launches.of_command(spec, command, "run", server.place)
        return Attached(self.launcher, launch, stdin)

    def start_query(self, app: App, readable: Sequence[Path], order: bytes) -> Attached:
        return Attached(self.launcher, self.launches.of_query(app, readable), order)

    async def require_release_untouched(self, spec: RunSpec, *, ready: bool) -> None:
        if (release := release_of(spec)).is_directory:
            await self.builder.require_untouched(release, seal=ready)

    async def examine(self, jobs: Jobs) -> list[Check]:
        return await examination.examine(self.launcher, jobs, self.launches.sockets)

    def process_groups(self, instance_id: str) -> list[int]:
        return self.launcher.groups_of(instance_id)

    def end_pauses(self, instance_id: str) -> None:
        self.launcher.end_pauses(instance_id)

    async def memory(self, instance_ids: Collection[str]) -> dict[str, int]:
        return await self.launcher.memory(instance_ids)

    async def close(self, instance: InstanceRecord) -> None:
        self.control.close(instance)
        await self.folders.remove(instance)
        await asyncio.to_thread(files.remove_tree, self.launches.socket_directory(instance))

    def _start_at_a_new_place(
        self, spec: RunSpec, choose: Callable[[Place], tuple[Launch, str]]
    ) -> Server:
        port = self.ports.borrow() if release_of(spec).is_directory else None
        place, give_back = self._new_place(spec, port), partial(self.ports.give_back, port)
        try:
            launch, kind = choose(place)
            process = self.launcher.launch(launch)
        except BaseException:
            give_back()
            raise
        headers = self.site.headers(spec.instance.host)
        token = self.launches.environments.token(spec)
        release, fixed_ports = release_of(spec), None
        if not _NAMES_ITS_PLACE.search((release.procfile or {}).get("web", "$CARLOS_SOCKET")):
            if (app_id := spec.app.id) not in self._fixed_ports:
                file = self.launches.layout.fixed_ports(app_id)
                self._fixed_ports[app_id] = FixedPorts(_PORT_APPEARS_WITHIN, file)
            fixed_ports = self._fixed_ports[app_id]
        return SocketServer(process, place, kind, headers, token, give_back, fixed_ports)

    def _for_template(self, spec: RunSpec) -> Launch:
        release = release_of(spec)
        command = self.templates.command(release, "template")
        return self.launches.of_template(spec.app, release, command)

    def _new_place(self, spec: RunSpec, port: int | None) -> Place:
        return Place(
            self.launches.socket_directory(spec.instance) / f"{next(self._starts)}.sock", port
        )


def _make_homes(paths: InstancePaths, sockets: Path) -> None:
    """Make $HOME and $TMPDIR as short links, because a socket's path may have only 107 bytes."""
    sockets.mkdir(parents=True, exist_ok=True)
    for name, directory in (("home", paths.home), ("tmp", paths.temporary)):
        with suppress(OSError):  # it is there already, or a full disk must not prevent a wake
            directory.mkdir(0o700)
        files.remove_tree(sockets / name)
        (sockets / name).symlink_to(directory)
