"""An instance's own project folder, for a release in which some paths belong to the instance.

The folder holds a hard link to each of the build's files, and a symbolic link into the instance's
data for each path that it keeps. Code that resolves its own path thus stays in the folder, SQLite
keeps its journal beside the real database, and no mount or namespace is needed. The folder lasts
while the instance is awake, and is read-only to the app.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from carlos.base import files
from carlos.base.layout import BuildPaths
from carlos.base.process.interface import StartFailed, run_to_success
from carlos.base.process.launcher import Launcher
from carlos.base.process.server import Place
from carlos.base.sandbox import seeding
from carlos.base.tasks import in_thread
from carlos.model.own_paths import stored_as
from carlos.model.records import InstanceRecord
from carlos.model.run_spec import RunSpec
from carlos.runtime.launches import Launches, release_of
from carlos.runtime.templates import PACKAGE

# No code in these looks for the project's folder, so one symbolic link stands for each.
_LINKED_WHOLE = {"node_modules", "static", "staticfiles", "public", "templates", "locale"}
_CACHE = ".cache-"  # in $TMPDIR, followed by a release's id


class Folders:
    def __init__(self, launches: Launches, launcher: Launcher, timeout: float) -> None:
        self._launches = launches
        self._launcher = launcher
        self._timeout = timeout
        self._made: dict[str, list[Path]] = {}  # by instance, the latest last

    async def provide(self, spec: RunSpec) -> None:
        """Make the instance's folder, and give it the seeds and downloads that it lacks."""
        release, paths = release_of(spec), self._launches.paths(spec)
        build, plan = self._launches.layout.build(spec.app.id, release.id), release.plan
        if not (plan.own_paths or (release.is_directory and build.home.exists())):
            return
        cache = paths.temporary / f"{_CACHE}{release.id}"
        targets = {path: paths.data / stored_as(plan, path) for path in plan.keep}
        targets |= {path: cache / path for path in plan.cache}
        folder, made = self._launches.folder(spec), self._made.setdefault(spec.instance.id, [])
        if targets and folder not in made:
            await in_thread(_make, build, folder, targets)
            made.append(folder)
        order = seeding.Order(
            own=[
                (str(build.seeds / path), str(to), path.endswith("/"))
                for path, to in targets.items()
            ],
            data=str(paths.data),
            temporary=str(paths.temporary),
            builds_home=str(build.home),
            home=str(paths.home),
        )
        if await in_thread(seeding.is_needed, order):
            await self._seed(spec, order)

    async def remove(self, instance: InstanceRecord) -> None:
        """Remove the instance's folders, and the caches of all but its last release."""
        if made := self._made.pop(instance.id, None):
            temporary = self._launches.layout.instance(instance.app_id, instance.id).temporary
            await in_thread(_remove, made, temporary)

    async def _seed(self, spec: RunSpec, order: seeding.Order) -> None:
        """Copy in a confined process, as the app may have left links anywhere in its data."""
        script = self._launches.layout.library / PACKAGE / "seeding.py"
        command = [sys.executable, "-IS", str(script), json.dumps(order)]
        launch = self._launches.of_command(spec, command, "box", Place(Path(os.devnull)))
        process = self._launcher.launch(replace(launch, is_limited=False, account=None))
        if failure := await run_to_success(process, self._timeout):
            error = StartFailed(f"copying the release's files into the instance {failure}")
            error.output = process.last_output()
            raise error


def _make(build: BuildPaths, folder: Path, targets: dict[str, Path]) -> None:
    files.remove_tree(folder)  # a crash may have left one
    build.folders.mkdir(exist_ok=True)
    links = {path.rstrip("/"): target for path, target in targets.items()}
    above = {str(parent) for path in links for parent in Path(path).parents}
    made = _link(str(build.code), str(folder), "", above)
    for path, target in links.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).symlink_to(target)
    for directory in (*made, *(f"{folder}/{path}" for path in above)):
        os.chmod(directory, 0o555)


def _link(source: str, copy: str, prefix: str, above_own_paths: set[str]) -> list[str]:
    """Fill a new directory with links, and return the directories that it has made."""
    os.mkdir(copy)
    made = [copy]
    for entry in os.scandir(source):
        path, place = prefix + entry.name, f"{copy}/{entry.name}"
        is_whole = entry.name in _LINKED_WHOLE or source.endswith("/node_modules")
        if not entry.is_dir(follow_symlinks=False):
            os.link(entry.path, place, follow_symlinks=False)
        elif is_whole and path not in above_own_paths:
            os.symlink(entry.path, place)
        else:
            made += _link(entry.path, place, f"{path}/", above_own_paths)
    return made


def _remove(folders: list[Path], temporary: Path) -> None:
    in_use = f"{_CACHE}{folders[-1].parents[1].name}"
    stale = (path for path in temporary.glob(f"{_CACHE}*") if path.name != in_use)
    for path in (*folders, *stale):
        files.remove_tree(path)
