"""The runtime of a real box."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import NoReturn

from carlos.core.blueprint import Blueprint
from carlos.core.checks import Check
from carlos.core.records import App, InstanceRecord, Release
from carlos.core.site import Site
from carlos.core.warmth import TemplateStatus
from carlos.process import (
    Attached,
    Launch,
    Launcher,
    Place,
    Process,
    Server,
    SocketServer,
    in_shell,
)
from carlos.releases import Builder, Shelf
from carlos.runtime import examination
from carlos.runtime.launches import Launches, release_of
from carlos.runtime.ports import Ports
from carlos.runtime.templates import Templates
from carlos.system import files
from carlos.system.helpers import Helpers
from carlos.system.layout import InstancePaths
from carlos.timers import ControlSockets


@dataclass
class LocalRuntime:
    site: Site
    launches: Launches
    launcher: Launcher
    templates: Templates
    shelf: Shelf
    builder: Builder
    control: ControlSockets
    _ports: Ports = field(default_factory=Ports)
    _starts: "count[int]" = field(default_factory=lambda: count(1))

    @property
    def limits_memory(self) -> bool:
        return "memory" in self.launcher.confinement.cgroups.homes

    async def run(self) -> NoReturn:
        await self.templates.run()

    async def build(self, app: App, release: Release) -> dict[str, str]:
        environment = partial(self.launches.environments.of_build, app, release)
        return await self.builder.build(release, environment)

    async def prepare(self, blueprint: Blueprint) -> None:
        await self.provide(blueprint.app, release_of(blueprint))

    async def provide(self, app: App, release: Release) -> None:
        await self.shelf.provide(release)
        if release.is_directory and not await self.builder.is_built(release):
            await self.build(app, release)

    async def supersede(self, blueprint: Blueprint, previous: Release) -> None:
        if (release := release_of(blueprint)).is_directory:
            await self.builder.make_newer(release, previous)

    async def open(self, blueprint: Blueprint) -> None:
        launches = self.launches
        sockets = launches.socket_directory(blueprint.instance)
        await asyncio.to_thread(_make_homes, launches.paths(blueprint), sockets)
        token = launches.environments.token(blueprint)
        await self.control.open(blueprint.instance, launches.control_socket(blueprint), token)

    def start_migration(self, blueprint: Blueprint) -> Process:
        place = self._new_place(blueprint, None)
        return self.launcher.launch(self.launches.of_role(blueprint, "release", place))

    def start_server(self, blueprint: Blueprint, *, may_be_warm: bool) -> Server:
        port = self._ports.borrow() if release_of(blueprint).is_directory else None
        place, give_back = self._new_place(blueprint, port), self._ports.give_back
        try:
            spec = plain = self.launches.of_role(blueprint, "web", place)
            if may_be_warm and blueprint.app.warm:
                spec = self.templates.quicken(blueprint, plain, self._for_template(blueprint))
            process = self.launcher.launch(spec)
        except BaseException:
            give_back(port)
            raise
        headers = self.site.headers(blueprint.instance.host)
        token = self.launches.environments.token(blueprint)
        kind = "plain" if spec is plain else "warm" if spec.template else "watched"
        return SocketServer(process, place, kind, headers, token, partial(give_back, port))

    def note_ready(self, blueprint: Blueprint, server: Server, failed: Server | None) -> None:
        if not blueprint.app.warm:
            return
        release = release_of(blueprint)
        if failed and (output := failed.process.last_output()):
            why = f"a {failed.kind} start failed where a plain one worked"
            self.templates.give_up(release, f"{why}: {output.splitlines()[-1][:200]}")
        elif failed:
            self.templates.discard(release)
        self.templates.note_ready(release, server.place, self._for_template(blueprint))

    async def template_of(self, app: App) -> TemplateStatus:
        return await self.templates.status(app.release_id or "")

    def forget_templates(self, app_id: str) -> None:
        self.templates.forget(app_id)

    def start_sidecar(self, blueprint: Blueprint, server: Server) -> Process:
        return self.launcher.launch(self.launches.of_role(blueprint, "sidecar", server.place))

    def start_command(
        self, blueprint: Blueprint, server: Server, arguments: Sequence[str], stdin: bytes
    ) -> Attached:
        release = release_of(blueprint)
        if arguments[0] == "app" and not release.is_directory:
            executable = self.launches.layout.executable(release.app_id, release.id)
            arguments = [str(executable), *arguments[1:]]
        # Through a shell for its "not found" and its status 127. The arguments stay as they are.
        command = [*in_shell('exec "$@"'), "run", *arguments]
        spec = self.launches.of_command(blueprint, command, "run", server.place)
        return Attached(self.launcher, spec, stdin)

    async def require_release_untouched(self, blueprint: Blueprint, *, ready: bool) -> None:
        if (release := release_of(blueprint)).is_directory:
            await self.builder.require_untouched(release, seal=ready)

    async def examine(self, helpers: Helpers) -> list[Check]:
        return await examination.examine(self.launcher, helpers, self.launches.sockets)

    async def memory(self, instance_ids: Collection[str]) -> dict[str, int]:
        return await self.launcher.memory(instance_ids)

    async def close(self, instance: InstanceRecord) -> None:
        self.control.close(instance)
        await asyncio.to_thread(files.remove_tree, self.launches.socket_directory(instance))

    def _for_template(self, blueprint: Blueprint) -> Launch:
        release = release_of(blueprint)
        command = self.templates.command(release, "template")
        return self.launches.of_template(blueprint.app, release, command)

    def _new_place(self, blueprint: Blueprint, port: int | None) -> Place:
        return Place(
            self.launches.socket_directory(blueprint.instance) / f"{next(self._starts)}.sock", port
        )


def _make_homes(paths: InstancePaths, sockets: Path) -> None:
    """Make $HOME and $TMPDIR as short links, because a socket's path may have only 107 bytes."""
    sockets.mkdir(parents=True, exist_ok=True)
    for name, directory in (("home", paths.home), ("tmp", paths.temporary)):
        with suppress(OSError):  # it is there already, or a full disk must not prevent a wake
            directory.mkdir(0o700)
        files.remove_tree(sockets / name)
        (sockets / name).symlink_to(directory)
