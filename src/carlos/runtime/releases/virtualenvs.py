"""An app's Python environments. Releases with the same requirements share one."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from packaging.specifiers import SpecifierSet
from uv import find_uv_bin

from carlos.base import files, progress
from carlos.base.layout import Layout
from carlos.base.tasks import Locks, in_thread
from carlos.model.records import Plan, Release
from carlos.runtime.releases import installers, interpreters, tree
from carlos.runtime.releases.interpreters import OWN, Interpreter
from carlos.runtime.releases.python import CONSTRAINTS, Requirements, requirements_of
from carlos.runtime.releases.steps import BuildFailed, Steps

_FINISHED = ".finished"


class Virtualenvs:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._lock = Locks()

    async def provide(self, release: Release, steps: Steps) -> None:
        """Link a build to its environment, if it needs one, on the Python that its plan has."""
        python, downloads = OWN, self._layout.pythons
        if named := release.plan.python:
            python = await in_thread(interpreters.exactly, named, downloads)
        await self._link(release, python, steps)

    async def choose(self, release: Release, steps: Steps, earlier: Sequence[Plan]) -> str | None:
        """Do the same for a plan that has no Python yet, and return the one to record.

        That is the nearest to the box's own that the project and its requirements allow.
        """
        downloads = self._layout.pythons
        ranges = await in_thread(interpreters.allowed_by, steps.directory)
        # What the last release had is tried first, which saves a failed install.
        last = [SpecifierSet(f"=={one.python}.*") for one in earlier[:1] if one.python]
        first = last if last and not any(ranges) else ranges
        python = await in_thread(interpreters.within, first, downloads)
        while True:
            try:
                await self._link(release, python, steps)
                return None if python == OWN else python.series
            except BuildFailed as error:
                if not (needed := interpreters.needed_after(error.output, python)):
                    raise
                progress.tell({"step": f"the requirements need Python {needed}"})
                ranges = [allowed & needed for allowed in ranges]
                python = await in_thread(interpreters.within, ranges, downloads)

    async def _link(self, release: Release, python: Interpreter, steps: Steps) -> None:
        paths = self._layout.build(release.app_id, release.id)
        find = partial(requirements_of, is_old=release.built_with is None)
        requirements = await in_thread(find, paths.code, release.id, release.plan, python)
        if requirements is None:
            return
        place = self._layout.environments(release.app_id) / requirements.key
        for link in (paths.venv, paths.python):
            link.unlink(missing_ok=True)
        paths.venv.symlink_to(place)
        if python != OWN:
            paths.python.symlink_to(python.path.parents[1])
        async with self._lock(str(place)):
            if not release.plan.installs_in_build and await in_thread(_is_finished, place):
                progress.tell({"step": f"{requirements.file} is unchanged"})
                return
            progress.tell({"step": f"installing {requirements.file} on Python {python.version}"})
            await self._install(release, requirements, python, steps.allowing(read=paths.readable))
            if not release.plan.installs_in_build:
                await in_thread(_finish, place)

    async def _install(
        self, release: Release, requirements: Requirements, python: Interpreter, steps: Steps
    ) -> None:
        place = self._layout.environments(release.app_id) / requirements.key
        cache = self._layout.package_cache(release.app_id) / "uv"
        scratch = self._layout.build(release.app_id, release.id).stand_in.root / "uv"
        for directory in (place, scratch):
            await in_thread(files.remove_tree, directory)
        for directory in (place, cache):
            await in_thread(files.make_directory, directory)
        variables = await in_thread(
            installers.give_to_uv,
            steps.environment.variables,
            scratch,
            requirements.names_index,
            with_credentials=steps.has_credentials,
        )
        steps = steps.with_variables(variables).allowing(write=[place, cache])
        uv: list[str | Path] = [find_uv_bin(), "--no-python-downloads", "--cache-dir", cache]
        what = f"installing {requirements.file}"
        await steps.run(
            what, [*uv, "venv", "--quiet", "--no-project", "--python", python.path, place]
        )
        wanted = await in_thread(_write_inputs, requirements, scratch)
        if requirements.file == "uv.lock":
            locked = place / "locked.txt"
            options = ["--quiet", "--frozen", "--no-dev", "--no-emit-project", f"--python={place}"]
            await steps.run(what, [*uv, "export", *options, "--output-file", locked])
            wanted += ["-r", locked, "-r", "pyproject.toml"]  # in case the lock is behind
        install: list[str | Path] = [*uv, "pip", "install", "--compile-bytecode", "--python", place]
        if requirements.file == "pylock.toml":  # uv takes nothing beside it
            await steps.run(what, [*install, "-r", requirements.file])
        if wanted:
            await steps.run(what, [*install, *wanted])


def _write_inputs(requirements: Requirements, directory: Path) -> list[str | Path]:
    """Write the files that uv is to read, and return the options that name them."""
    options: list[str | Path] = []
    for name, text in requirements.inputs.items():
        if text:
            files.write(directory / name, text.encode())
        if text != "" and name not in ("uv.lock", "pylock.toml"):
            options += ["-c" if name == CONSTRAINTS else "-r", directory / name if text else name]
    return options


def _is_finished(environment: Path) -> bool:
    """An environment holds its own path, so one that has moved is made again."""
    mark = environment / _FINISHED
    has_python = (environment / "bin/python").exists()
    return has_python and mark.is_file() and mark.read_text() == str(environment)


def _finish(environment: Path) -> None:
    files.sync_all(environment)
    files.write(environment / _FINISHED, str(environment).encode())
    tree.make_read_only(environment)
