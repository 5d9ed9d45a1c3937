"""Builds the command, environment and access of each process that a run spec can start."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from carlos.base.layout import InstancePaths, Layout
from carlos.base.process.cgroups import Limits
from carlos.base.process.interface import StartFailed
from carlos.base.process.isolation import Access
from carlos.base.process.launcher import Environment, Launch, in_shell
from carlos.base.process.output import Sink
from carlos.base.process.server import Place
from carlos.db.journal.app_log import AppLog
from carlos.model.own_paths import hint_at_refused_write
from carlos.model.records import App, InstanceRecord, Release
from carlos.model.run_spec import RunSpec
from carlos.model.timers import Timer
from carlos.runtime import query_reader
from carlos.runtime.environment import Environments

_MOST_HINTS = 5  # for one process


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
        folder = self.folder(spec) if release.is_directory else paths.data
        variables = control | place.variables
        return Launch(
            command,
            folder,
            self.environments.of_instance(spec, release, folder, sockets, **variables),
            self._output(spec, role, folder),
            Access(
                self._program(release),
                writable,
                [paths.root, sockets],
                ports,
                shown=self._shown(release),
            ),
            Limits(spec.app.memory, group_cores=spec.app.cpu),
            spec.app.disk,
            owner=spec.instance.id,
            account=self.environments.account_of(spec.app),
            group=place.group,
            may_page_out=role == "web" and spec.app.sleep == "suspend",
        )

    def of_timer(self, spec: RunSpec, timer: Timer, place: Place, hear: Sink) -> Launch:
        schedule, release = timer.schedule, release_of(spec)
        assert schedule and schedule.command and timer.pending
        first, space, rest = schedule.command.partition(" ")
        line = (release.procfile or {}).get(first, first) + space + rest
        launch = self.of_command(spec, in_shell(line), f"tick:{timer.name}", place)
        variables = {**launch.environment.variables, **schedule.env}
        variables |= {"CARLOS_SCHEDULE": timer.name, "CARLOS_SCHEDULE_AT": str(timer.pending.at)}
        if not release.is_directory:  # so that `app` is the executable, as it is for `run`
            variables["PATH"] = (
                f"{self.layout.release(spec.app.id, release.id)}:{variables['PATH']}"
            )

        def output(text: str) -> None:
            launch.output(text)
            hear(text)

        environment = replace(launch.environment, variables=variables)
        return replace(launch, environment=environment, output=output)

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
            Access(
                self._program(release), ports=None, read_only=of_the_app, shown=self._shown(release)
            ),
            owner=release.id,
            account=self.environments.account_of(app),
        )

    def of_query(self, app: App, readable: Sequence[Path]) -> Launch:
        program = Path(query_reader.__file__)
        return Launch(
            [sys.executable, "-IS", program],
            Path("/"),
            Environment({}),
            lambda _: None,
            Access([program, *readable], shown=readable),
            Limits(app.memory),
        )

    def paths(self, spec: RunSpec) -> InstancePaths:
        return self.layout.instance(spec.app.id, spec.instance.id)

    def folder(self, spec: RunSpec) -> Path:
        """Where a directory release runs: in the shared build, or in the instance's own copy."""
        build = self.layout.build(spec.app.id, (release := release_of(spec)).id)
        return build.folders / spec.instance.id if release.plan.own_paths else build.code

    def socket_directory(self, instance: InstanceRecord) -> Path:
        return self.sockets / instance.app_id / instance.id

    def control_socket(self, spec: RunSpec) -> Path:
        return self.socket_directory(spec.instance) / "control.sock"

    def _output(self, spec: RunSpec, role: str, folder: Path) -> Sink:
        """Log a process's output, with a hint after each new write that its folder has refused."""
        release = release_of(spec)
        given: set[str | None] = {None}

        def write(text: str) -> None:
            self.app_log.write(spec.instance, role, text)
            if release.is_directory and len(given) <= _MOST_HINTS:
                hint = hint_at_refused_write(text, str(folder), release.plan)
                if hint not in given:
                    given.add(hint)
                    self.app_log.write(spec.instance, role, f"carlos: {hint}")

        return write

    def _code(self, release: Release) -> Path:
        return self.layout.build(release.app_id, release.id).code

    def _shown(self, release: Release) -> list[Path]:
        if not release.is_directory:
            return self._program(release)
        return [self.layout.builds(release.app_id), self.layout.environments(release.app_id)]

    def _program(self, release: Release) -> list[Path]:
        if not release.is_directory:
            return [self.layout.release(release.app_id, release.id)]
        return [*self.layout.build(release.app_id, release.id).readable, self.layout.library]


def release_of(spec: RunSpec) -> Release:
    if spec.release is None:
        raise StartFailed("the app has no release to run", "deploy or promote one")
    return spec.release
