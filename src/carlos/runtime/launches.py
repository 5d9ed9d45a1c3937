"""Builds the command, environment and access of each process that a run spec can start."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from carlos.base.layout import InstancePaths, Layout
from carlos.base.process.cgroups import Limits
from carlos.base.process.interface import StartFailed
from carlos.base.process.isolation import Access
from carlos.base.process.launcher import Launch, in_shell
from carlos.base.process.server import Place
from carlos.db.journal.app_log import AppLog
from carlos.model.records import App, InstanceRecord, Release
from carlos.model.run_spec import RunSpec
from carlos.runtime.environment import Environments


@dataclass(frozen=True)
class Launches:
    layout: Layout
    sockets: Path
    environments: Environments
    app_log: AppLog

    def of_role(self, spec: RunSpec, role: str, place: Place) -> Launch:
        release = release_of(spec)
        if release.procfile:
            return self.of_command(spec, in_shell(release.procfile[role]), role, place)
        command = [str(self.layout.executable(release.app_id, release.id))]
        if role == "web":
            command += ["--socket", str(place.socket), "--db", str(self.paths(spec).database)]
        else:
            command += ["sidecar", "run"]
        return self.of_command(spec, command, role, place)

    def of_command(self, spec: RunSpec, command: list[str], role: str, place: Place) -> Launch:
        release, paths = release_of(spec), self.paths(spec)
        sockets = self.socket_directory(spec.instance)
        control = {"CARLOS_CONTROL_SOCKET": str(self.control_socket(spec))}
        writable, ports = [paths.data, paths.temporary, sockets], [place.port] if place.port else []
        return Launch(
            command,
            self._code(release) if release.is_directory else paths.data,
            self.environments.of_instance(spec, release, sockets, **control, **place.variables),
            partial(self.app_log.write, spec.instance, role),
            Access(self._program(release), writable, [paths.root, sockets], ports),
            Limits(spec.app.memory),
            owner=spec.instance.id,
        )

    def of_template(self, app: App, release: Release, command: list[str | Path]) -> Launch:
        """The launch of a release's template.

        A child can only narrow its template's access, so a template can reach all its app's
        instances. It sees them read-only, because the box trusts the names in their directories.
        """
        of_the_app = [self.layout.instances(app.id), self.sockets / app.id]
        return Launch(
            command,
            self._code(release),
            self.environments.of_template(app, release),
            lambda _: None,
            Access(self._program(release), ports=None, read_only=of_the_app),
            owner=release.id,
        )

    def paths(self, spec: RunSpec) -> InstancePaths:
        return self.layout.instance(spec.app.id, spec.instance.id)

    def socket_directory(self, instance: InstanceRecord) -> Path:
        return self.sockets / instance.app_id / instance.id

    def control_socket(self, spec: RunSpec) -> Path:
        return self.socket_directory(spec.instance) / "control.sock"

    def _code(self, release: Release) -> Path:
        return self.layout.build(release.app_id, release.id).code

    def _program(self, release: Release) -> list[Path]:
        if not release.is_directory:
            return [self.layout.release(release.app_id, release.id)]
        build = self.layout.build(release.app_id, release.id)
        return [build.code, build.venv, *build.fence, self.layout.library]


def release_of(spec: RunSpec) -> Release:
    if spec.release is None:
        raise StartFailed("the app has no release to run", "deploy or promote one")
    return spec.release
