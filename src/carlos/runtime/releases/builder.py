"""Makes a directory release runnable: unpack, install, `build:`, compile.

A build stays writable until an instance has started on it, so that an app which writes there is
caught by name and in its deploy. From then on it is read-only.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel, ValidationError
from uv import find_uv_bin

from carlos.base import files, progress
from carlos.base.jobs import Jobs, Priority
from carlos.base.layout import BuildPaths, Layout
from carlos.base.process.interface import StartFailed, run_to_success
from carlos.base.process.isolation import Access
from carlos.base.process.launcher import Environment, Launch, Launcher, in_shell
from carlos.base.tasks import Locks, in_thread
from carlos.model.errors import CarlosError
from carlos.model.names import MAX_RELEASE_ENTRIES
from carlos.model.records import Release
from carlos.runtime.releases import installers, tree
from carlos.runtime.releases.python import CONSTRAINTS, Requirements, requirements_of
from carlos.storage.snapshots.tree import survey

_FINISHED = ".finished"


class BuildFailed(CarlosError):
    code = "build_failed"
    http_status = 422


class _Built(BaseModel):
    where: str  # a build holds paths, so one that has moved or lost its Python is made again
    procfile: dict[str, str]
    fingerprint: str | None  # None once it is read-only


class Builder:
    def __init__(
        self, layout: Layout, sockets: Path, launcher: Launcher, jobs: Jobs, timeout: float
    ) -> None:
        self._layout = layout
        self._sockets = sockets
        self._launcher = launcher
        self._jobs = jobs
        self._timeout = timeout
        self._lock = Locks()
        self._sealed: set[str] = set()

    async def is_built(self, release: Release) -> bool:
        return release.id in self._sealed or await self._built(release) is not None

    async def build(
        self, release: Release, environment: Callable[[], Environment]
    ) -> dict[str, str]:
        async with self._lock(release.id):
            built = await self._built(release)
            if built is None or await self._is_touched(release, built):
                built = await self._build(release, environment())
        return built.procfile

    async def make_newer(self, release: Release, previous: Release) -> None:
        """Date this build's files after those of `previous`.

        After a rollback a browser asks for a page "if modified since" the bad one's date. With
        older files the app would answer 304, and the browser would keep the bad page.
        """
        paths, record = self._paths(release), self._paths(previous).record
        after = int(record.stat().st_mtime if record.exists() else previous.created_at)
        async with self._lock(release.id):
            built = await self._built(release)
            if built is None or int(await in_thread(tree.oldest_time, paths.code)) > after:
                return
            is_watched = built.fingerprint and not await self._is_touched(release, built)
            moment = max(time.time(), after + 1)
            await self._jobs.run(Priority.URGENT, tree.set_times, paths.code, moment)
            if is_watched:
                now = await self._jobs.run(Priority.URGENT, survey, paths.code)
                await self._note(paths, built.model_copy(update={"fingerprint": now.fingerprint}))
            os.utime(paths.record, (moment, moment))

    async def require_untouched(self, release: Release, *, seal: bool) -> None:
        if release.id in self._sealed:
            return
        paths = self._paths(release)
        async with self._lock(release.id):
            if (built := await self._built(release)) is None:
                return
            if await self._is_touched(release, built):
                name = await self._jobs.run(Priority.URGENT, tree.last_written, paths.code)
                raise StartFailed(
                    f"wrote to {name!r} in its release, which all its instances share",
                    "keep the database at $CARLOS_DB and other files in $CARLOS_DATA_DIR, "
                    "or make the file in a build: line",
                )
            if seal and built.fingerprint:
                await self._note(paths, built.model_copy(update={"fingerprint": None}))
                await self._jobs.run(Priority.URGENT, tree.make_read_only, paths.code)
            if seal:
                self._sealed.add(release.id)

    async def _build(self, release: Release, environment: Environment) -> _Built:
        paths, run = self._paths(release), self._jobs.run
        archive = self._layout.source(release.app_id, release.id)
        # A release from before the limit has no `built_with`, and must still be rebuilt.
        most_entries = MAX_RELEASE_ENTRIES if release.built_with else inf
        procfile = await run(Priority.URGENT, tree.unpack, archive, paths, most_entries)
        for path, content in paths.fence.items():
            await in_thread(files.write, path, content)

        with TemporaryDirectory(dir=self._sockets) as links:
            # A link keeps them short, as a unix socket's path may have only 107 bytes.
            (home := Path(links, "home")).symlink_to(paths.stand_in.temporary)
            homes = {"HOME": str(home), "TMPDIR": str(home)}
            environment = replace(environment, variables={**homes, **environment.variables})
            access = await in_thread(self._access, release, home.parent)
            launch = Launch((), paths.code, environment, _tell_output, access)
            if requirements := await in_thread(requirements_of, paths.code, release.id):
                await self._provide(release, requirements, launch, access)
            if line := procfile.get("build"):
                progress.tell({"step": f"build: {line}"})
                await self._step("the build: line", replace(launch, command=in_shell(line)))
            if requirements:
                command = (
                    paths.venv / "bin/python",
                    "-Im",
                    "compileall",
                    "-qq",
                    "-x",
                    "node_modules",
                    ".",
                )
                with suppress(BuildFailed):  # a file that does not compile may never be imported
                    await self._step("compiling", replace(launch, command=command))

        await in_thread(files.remove_tree, paths.stand_in.root)
        await in_thread(files.sync_all, paths.root)
        fingerprint = (await run(Priority.URGENT, survey, paths.code)).fingerprint
        built = _Built(where=_where(paths.root), procfile=procfile, fingerprint=fingerprint)
        await self._note(paths, built)
        return built

    async def _provide(
        self, release: Release, requirements: Requirements, launch: Launch, access: Access
    ) -> None:
        """Link the build to an environment with these requirements, installing one if need be."""
        paths = self._paths(release)
        place = self._layout.environments(release.app_id) / requirements.key
        paths.venv.symlink_to(place)
        async with self._lock(str(place)):
            if await in_thread(_is_finished, place):
                progress.tell({"step": f"{requirements.file} is unchanged"})
                return
            progress.tell({"step": f"installing {requirements.file}"})
            await in_thread(files.remove_tree, place)
            filling = [place, self._layout.package_cache(release.app_id)]
            for directory in filling:
                await in_thread(files.make_directory, directory)
            variables = await in_thread(
                installers.give_to_uv,
                launch.environment.variables,
                paths.stand_in.temporary / "settings",
                requirements.names_index,
            )
            launch = replace(
                launch,
                environment=replace(launch.environment, variables=variables),
                access=replace(access, write=[*access.write, *filling]),
            )
            for command in await in_thread(self._install, release, requirements, place):
                await self._step(
                    f"installing {requirements.file}", replace(launch, command=command)
                )
            await in_thread(_finish, place)

    def _access(self, release: Release, links: Path) -> Access:
        """What a build may read and write.

        It can never write to a directory's parent, because the box trusts these names not to become
        links.
        """
        paths, isolation = self._paths(release), self._launcher.confinement.isolation
        read = [paths.venv, self._layout.library, *paths.fence, *installers.settings()]
        read += isolation.also(installers.named_paths()) if isolation else []
        write = [paths.code, paths.stand_in.data, paths.stand_in.temporary]
        return Access(read, write, [self._layout.app(release.app_id), links])

    def _install(
        self, release: Release, requirements: Requirements, place: Path
    ) -> list[Sequence[str | Path]]:
        """Write the files that uv is to read, and return the commands to run."""
        cache = self._layout.package_cache(release.app_id)
        uv: list[str | Path] = [find_uv_bin(), "--no-python-downloads", "--cache-dir", cache]
        commands: list[Sequence[str | Path]] = [
            [*uv, "venv", "--quiet", "--no-project", "--python", sys.executable, place]
        ]
        wanted: list[str | Path] = []
        for name, text in requirements.inputs.items():
            made = self._paths(release).stand_in.temporary / "requirements" / name
            if text:
                files.write(made, text.encode())
            if text != "":
                wanted += ["-c" if name == CONSTRAINTS else "-r", made if text else name]
        if requirements.file == "uv.lock":
            locked = place / "locked.txt"
            options = ["--quiet", "--frozen", "--no-dev", "--no-emit-project"]
            commands.append([*uv, "export", *options, "--python", place, "--output-file", locked])
            wanted = ["-r", locked, "-r", "pyproject.toml"]  # in case the lock is behind
        if wanted:
            install = ["pip", "install", "--compile-bytecode"]
            commands.append([*uv, *install, "--python", place, *wanted])
        return commands

    async def _step(self, what: str, spec: Launch) -> None:
        process = self._launcher.launch(spec)
        if failure := await run_to_success(process, self._timeout):
            error = BuildFailed(f"{what} {failure}")
            error.output = process.last_output()
            raise error

    async def _built(self, release: Release) -> _Built | None:
        paths = self._paths(release)
        with suppress(FileNotFoundError, ValidationError):
            built = _Built.model_validate_json(await in_thread(paths.record.read_bytes))
            whole = paths.code.exists() and paths.venv.is_symlink() == paths.venv.exists()
            return built if whole and built.where == _where(paths.root) else None
        return None

    async def _is_touched(self, release: Release, built: _Built) -> bool:
        if built.fingerprint is None:
            return False
        now = await self._jobs.run(Priority.URGENT, survey, self._paths(release).code)
        return now.fingerprint != built.fingerprint

    async def _note(self, paths: BuildPaths, built: _Built) -> None:
        await in_thread(files.write, paths.record, built.model_dump_json().encode())

    def _paths(self, release: Release) -> BuildPaths:
        return self._layout.build(release.app_id, release.id)


def _where(path: Path) -> str:
    return f"{path} {sys.base_prefix} {sys.version_info[:2]}"


def _is_finished(environment: Path) -> bool:
    mark = environment / _FINISHED
    return mark.is_file() and mark.read_text() == _where(environment)


def _finish(environment: Path) -> None:
    files.sync_all(environment)
    files.write(environment / _FINISHED, _where(environment).encode())
    tree.make_read_only(environment)


def _tell_output(text: str) -> None:
    progress.tell({"output": text})
