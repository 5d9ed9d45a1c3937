"""From a blueprint to the launch of each of its processes, by the app contract."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from carlos.core.blueprint import Blueprint
from carlos.core.records import App, InstanceRecord, Release
from carlos.journal import Logbook
from carlos.process import Access, Launch, Limits, Place, StartFailed, in_shell
from carlos.runtime.environment import Environments
from carlos.system.layout import InstancePaths, Layout


@dataclass(frozen=True)
class Launches:
    layout: Layout
    sockets: Path
    environments: Environments
    logbook: Logbook

    def of_role(self, blueprint: Blueprint, role: str, place: Place) -> Launch:
        release = release_of(blueprint)
        if release.procfile:
            return self.of_command(blueprint, in_shell(release.procfile[role]), role, place)
        command = [str(self.layout.executable(release.app_id, release.id))]
        if role == "web":
            command += ["--socket", str(place.socket), "--db", str(self.paths(blueprint).database)]
        else:
            command += ["sidecar", "run"]
        return self.of_command(blueprint, command, role, place)

    def of_command(
        self, blueprint: Blueprint, command: list[str], role: str, place: Place
    ) -> Launch:
        release, paths = release_of(blueprint), self.paths(blueprint)
        sockets = self.socket_directory(blueprint.instance)
        control = {"CARLOS_CONTROL_SOCKET": str(self.control_socket(blueprint))}
        writable, ports = [paths.data, paths.temporary, sockets], [place.port] if place.port else []
        return Launch(
            command,
            self._code(release) if release.is_directory else paths.data,
            self.environments.of_instance(
                blueprint, release, sockets, **control, **place.variables
            ),
            partial(self.logbook.write, blueprint.instance, role),
            Access(self._program(release), writable, [paths.root, sockets], ports),
            Limits(blueprint.app.memory),
            owner=blueprint.instance.id,
        )

    def of_template(self, app: App, release: Release, command: list[str | Path]) -> Launch:
        """A child can only narrow what its template may reach, so that is all its app's.

        But the box trusts the names in these directories, so they are frozen.
        """
        of_the_app = [self.layout.instances(app.id), self.sockets / app.id]
        return Launch(
            command,
            self._code(release),
            self.environments.of_template(app, release),
            lambda _: None,
            Access(self._program(release), ports=None, frozen=of_the_app),
            owner=release.id,
        )

    def paths(self, blueprint: Blueprint) -> InstancePaths:
        return self.layout.instance(blueprint.app.id, blueprint.instance.id)

    def socket_directory(self, instance: InstanceRecord) -> Path:
        return self.sockets / instance.app_id / instance.id

    def control_socket(self, blueprint: Blueprint) -> Path:
        return self.socket_directory(blueprint.instance) / "control.sock"

    def _code(self, release: Release) -> Path:
        return self.layout.build(release.app_id, release.id).code

    def _program(self, release: Release) -> list[Path]:
        if not release.is_directory:
            return [self.layout.release(release.app_id, release.id)]
        build = self.layout.build(release.app_id, release.id)
        return [build.code, build.venv, *build.fence, self.layout.library]


def release_of(blueprint: Blueprint) -> Release:
    if blueprint.release is None:
        raise StartFailed("the app has no release to run", "deploy or promote one")
    return blueprint.release
