"""Unpacks, dates and protects a directory release's files. Every call blocks."""

import os
from pathlib import Path

from carlos.base import files, project, trees
from carlos.base.layout import BuildPaths
from carlos.model.names import MAX_RELEASE_BYTES


def unpack(archive: Path, build: BuildPaths, most_entries: float) -> dict[str, str]:
    """Start a build afresh. Returns its Procfile."""
    build.record.unlink(missing_ok=True)
    files.remove_tree(build.root)
    for directory in (build.stand_in.data, build.stand_in.temporary):
        files.make_directory(directory)
    trees.unpack(archive, build.code, MAX_RELEASE_BYTES, most_entries)
    for path in _everything(build.code):
        if path.is_symlink():
            project.require_inside(build.code, path)
    return project.read_procfile(build.code)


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
