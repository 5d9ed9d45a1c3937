"""The runtime of a real box."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

from carlos.core.blueprint import Blueprint
from carlos.core.checks import Check
from carlos.core.records import App, Release
from carlos.core.site import Site
from carlos.journal import Logbook
from carlos.process import (
    Access,
    Attached,
    Launch,
    Launcher,
    Limits,
    Place,
    Process,
    Server,
    SocketServer,
    StartFailed,
    in_shell,
)
from carlos.releases import Builder
from carlos.runtime import examination
from carlos.runtime.environment import Environments
from carlos.runtime.ports import Ports
from carlos.system import files
from carlos.system.layout import InstancePaths, Layout
from carlos.timers import ControlSockets


@dataclass
class LocalRuntime:
    layout: Layout
    sockets: Path
    site: Site
    environments: Environments
    launcher: Launcher
    builder: Builder
    control: ControlSockets
    logbook: Logbook
    _ports: Ports = field(default_factory=Ports)
    _starts: "count[int]" = field(default_factory=lambda: count(1))

    @property
    def limits_memory(self) -> bool:
        return "memory" in self.launcher.confinement.cgroups.homes

    async def build(self, app: App, release: Release) -> dict[str, str]:
        return await self.builder.build(release, partial(self.environments.of_build, app, release))

    async def prepare(self, blueprint: Blueprint) -> None:
        release = _release_of(blueprint)
        if release.is_directory and not await self.builder.is_built(release):
            await self.build(blueprint.app, release)

    async def open(self, blueprint: Blueprint) -> None:
        await asyncio.to_thread(files.make_directory, self._paths(blueprint).scratch)
        self._socket_directory(blueprint).mkdir(exist_ok=True)
        token = self.environments.token(blueprint)
        await self.control.open(blueprint.instance, self._control_socket(blueprint), token)

    def start_migration(self, blueprint: Blueprint) -> Process:
        place = Place(self._new_socket(blueprint))
        return self.launcher.launch(self._for_role(blueprint, "release", place))

    def start_server(self, blueprint: Blueprint) -> Server:
        port = self._ports.borrow() if _release_of(blueprint).is_directory else None
        place, give_back = Place(self._new_socket(blueprint), port), self._ports.give_back
        try:
            process = self.launcher.launch(self._for_role(blueprint, "web", place))
        except BaseException:
            give_back(port)
            raise
        headers = self.site.headers(blueprint.instance.host)
        token = self.environments.token(blueprint)
        return SocketServer(process, place, headers, token, partial(give_back, port))

    def start_sidecar(self, blueprint: Blueprint, server: Server) -> Process:
        return self.launcher.launch(self._for_role(blueprint, "sidecar", server.place))

    def start_command(
        self, blueprint: Blueprint, server: Server, arguments: Sequence[str], stdin: bytes
    ) -> Attached:
        release = _release_of(blueprint)
        if arguments[0] == "app" and not release.is_directory:
            arguments = [str(self.layout.executable(release.app_id, release.id)), *arguments[1:]]
        # Through a shell for its "not found" and its status 127. The arguments stay as they are.
        command = [*in_shell('exec "$@"'), "run", *arguments]
        return Attached(self.launcher, self._launch(blueprint, command, "run", server.place), stdin)

    async def require_release_untouched(self, blueprint: Blueprint, *, ready: bool) -> None:
        if (release := _release_of(blueprint)).is_directory:
            await self.builder.require_untouched(release, seal=ready)

    async def examine(self) -> list[Check]:
        return await examination.examine(self.launcher, self.sockets)

    async def memory(self, instance_ids: Collection[str]) -> dict[str, int]:
        return await self.launcher.memory(instance_ids)

    async def close(self, blueprint: Blueprint) -> None:
        self.control.close(blueprint.instance)
        await asyncio.to_thread(files.remove_tree, self._socket_directory(blueprint))

    def _for_role(self, blueprint: Blueprint, role: str, place: Place) -> Launch:
        release = _release_of(blueprint)
        if release.procfile:
            return self._launch(blueprint, in_shell(release.procfile[role]), role, place)
        command = [str(self.layout.executable(release.app_id, release.id))]
        if role == "web":
            command += ["--socket", str(place.socket), "--db", str(self._paths(blueprint).database)]
        else:
            command += ["sidecar", "run"]
        return self._launch(blueprint, command, role, place)

    def _launch(self, blueprint: Blueprint, command: list[str], role: str, place: Place) -> Launch:
        release, paths = _release_of(blueprint), self._paths(blueprint)
        build, sockets = (
            self.layout.build(release.app_id, release.id),
            self._socket_directory(blueprint),
        )
        program = [self.layout.release(release.app_id, release.id)]
        if release.is_directory:
            program = [build.code, build.venv, self.layout.library]
        control = {"CARLOS_CONTROL_SOCKET": str(self._control_socket(blueprint))}
        return Launch(
            command,
            build.code if release.is_directory else paths.data,
            self.environments.of_instance(blueprint, release, **control, **place.variables),
            partial(self.logbook.write, blueprint.instance, role),
            Access(
                program, [paths.data, paths.scratch, sockets], [paths.root, sockets], place.port
            ),
            Limits(blueprint.app.memory),
            owner=blueprint.instance.id,
        )

    def _paths(self, blueprint: Blueprint) -> InstancePaths:
        return self.layout.instance(blueprint.app.id, blueprint.instance.id)

    def _socket_directory(self, blueprint: Blueprint) -> Path:
        return self.sockets / blueprint.instance.id

    def _new_socket(self, blueprint: Blueprint) -> Path:
        return self._socket_directory(blueprint) / f"{next(self._starts)}.sock"

    def _control_socket(self, blueprint: Blueprint) -> Path:
        return self._socket_directory(blueprint) / "control.sock"


def _release_of(blueprint: Blueprint) -> Release:
    if blueprint.release is None:
        raise StartFailed("the app has no release to run", "deploy or promote one")
    return blueprint.release
