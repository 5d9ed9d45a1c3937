"""Unpacks, finishes, dates and protects a directory release's files. Every call blocks."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from carlos.base import files, project, trees
from carlos.base.layout import BuildPaths
from carlos.model.errors import BadInput
from carlos.model.names import MAX_RELEASE_BYTES
from carlos.model.own_paths import covers, is_database
from carlos.model.project_file import ProjectFile
from carlos.model.records import Plan
from carlos.storage.snapshots.tree import COMPANIONS

# What installers leave in a build's $HOME, and no app reads.
_INSTALLERS_LEAVINGS = (
    *(".npm", ".yarn", ".bun", ".node-gyp", ".local/share/pnpm", ".local/state", ".config"),
    *(f".cache/{name}" for name in ("pip", "uv", "yarn", "pnpm", "node-gyp", "go-build")),
)


def unpack(archive: Path, build: BuildPaths, most_entries: float) -> None:
    """Start a build afresh."""
    build.record.unlink(missing_ok=True)
    files.remove_tree(build.root)
    for directory in (build.stand_in.data, build.stand_in.temporary, build.home, build.tools):
        files.make_directory(directory)
    trees.unpack(archive, build.code, MAX_RELEASE_BYTES, most_entries)
    for path in _everything(build.code):
        if path.is_symlink():
            project.require_inside(build.code, path)
    for path, content in build.fence.items():
        files.write(path, content)


def with_folders_marked(code: Path, file: ProjectFile) -> ProjectFile:
    """End in a slash each own path that is a folder, or that is missing and has no suffix."""

    def marked(path: str) -> str:
        place = code / path
        is_folder = place.is_dir() if place.exists() else not place.suffix
        return f"{path.rstrip('/')}/" if is_folder else path

    return replace(file, keep=list(map(marked, file.keep)), cache=list(map(marked, file.cache)))


def databases(code: Path) -> list[str]:
    return sorted(str(path.relative_to(code)) for path in _databases(code))


def finish(build: BuildPaths, plan: Plan) -> None:
    """Set the seeds aside, and remove what the build no longer needs."""
    _set_seeds_aside(build, plan)
    for leaving in (build.home / name for name in _INSTALLERS_LEAVINGS):
        if _is_plain(build.home, leaving.parent):
            files.remove_tree(leaving)
    if all(path.is_dir() for path in _everything(build.home)):
        files.remove_tree(build.home)
    files.remove_tree(build.stand_in.root)
    files.sync_all(build.root)


def _set_seeds_aside(build: BuildPaths, plan: Plan) -> None:
    for database in list(_databases(build.code)):
        name = str(database.relative_to(build.code))
        if covers(plan.own_paths, name) and not covers(plan.seeded, name):
            for suffix in ("", *COMPANIONS):
                Path(f"{database}{suffix}").unlink(missing_ok=True)
        else:
            _leave_wal_mode(database)
    for path in plan.own_paths:
        if not _is_plain(build.code, (build.code / path).parent):
            raise BadInput(f"{path!r} cannot belong to the instance, as it lies behind a link")
        if any((build.code / above).is_file() for above in Path(path).parents):
            raise BadInput(f"{path!r} cannot belong to the instance, as its folder is a file")
        if (build.code / path).is_symlink():
            (build.code / path).unlink()
        elif (build.code / path).exists():
            files.make_directory((build.seeds / path).parent)
            (build.code / path).rename(build.seeds / path)


def make_read_only(root: Path) -> None:
    for path in (root, *_everything(root)):
        if not path.is_symlink():
            path.chmod(path.stat().st_mode & 0o555)


def oldest_time(root: Path) -> float:
    """The earliest time of change at the top of a build, among what `set_times` sets."""
    return min((path.lstat().st_mtime for path in root.iterdir() if _is_dated(path)), default=0)


def set_times(root: Path, moment: float) -> None:
    for path in filter(_is_dated, _everything(root)):
        os.utime(path, (moment, moment), follow_symlinks=False)


def last_written(root: Path) -> str:
    def recency(path: Path) -> tuple[int, bool]:
        return path.lstat().st_ctime_ns, not path.is_dir()

    return str(max((root, *_everything(root)), key=recency).relative_to(root))


def _everything(root: Path) -> list[Path]:
    return [Path(parent, name) for parent, some, more in os.walk(root) for name in some + more]


def _is_dated(path: Path) -> bool:
    """Whether a file's time may be changed.

    Python sources keep theirs, which compiled files record.
    """
    return path.suffix != ".py"


def _is_plain(root: Path, path: Path) -> bool:
    """Whether the way from `root` to `path` has no link, which a build could aim anywhere."""
    return Path(os.path.realpath(path)) == root.resolve() / path.relative_to(root)


def _databases(code: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(code):
        folders[:] = [name for name in folders if name != "node_modules"]
        paths = (Path(parent, name) for name in names if is_database(name))
        yield from (path for path in paths if path.is_file() and not path.is_symlink())


def _leave_wal_mode(database: Path) -> None:
    """In WAL mode even a reader writes beside the database, which a release does not allow."""
    with database.open("rb") as file:
        is_in_wal_mode = file.read(20)[18:] == b"\2\2"
    if is_in_wal_mode and not any(Path(f"{database}{one}").is_symlink() for one in COMPANIONS):
        with suppress(sqlite3.Error), closing(sqlite3.connect(database)) as connection:
            connection.execute("PRAGMA journal_mode = DELETE")
