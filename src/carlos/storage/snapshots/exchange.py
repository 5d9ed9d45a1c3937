"""Making a data directory of an upload, or of another directory."""

import shutil
from collections.abc import Collection
from pathlib import Path

from carlos.base import files, trees
from carlos.base.layout import DATABASE_NAME
from carlos.base.progress import Stage
from carlos.model.names import MAX_RELEASE_ENTRIES
from carlos.model.snapshots import Contents
from carlos.storage.snapshots import databases
from carlos.storage.snapshots.examine import is_vital, settle
from carlos.storage.snapshots.tree import COMPANIONS, walk


def accept(upload: Path, target: Path, *, is_archive: bool) -> Contents:
    """Make a checked directory of an upload. Raises Damaged or BadInput."""
    Stage("checking")
    if is_archive:
        trees.unpack(upload, target, shutil.disk_usage(upload).free, MAX_RELEASE_ENTRIES)
    else:
        databases.check(upload, "the file")
        files.publish(upload, target / DATABASE_NAME)
    has_files = settle(target).has_files
    main = Contents((DATABASE_NAME,))
    filled = [
        found.path
        for found in walk(target)
        if is_vital(found, main) and databases.check(target / found.path, found.path)
    ]
    return Contents(tuple(filled), has_files)


def copy_tree(root: Path, target: Path, without: Collection[str] = ()) -> None:
    """Copy a directory that no process is using, but for some of its databases."""
    left_out = {name + suffix for name in without for suffix in ("", *COMPANIONS)}
    target.mkdir(0o700, exist_ok=True)
    for found in walk(root):
        if found.path in left_out or found.path.partition("/")[0] in left_out:
            continue
        if found.is_directory:
            (target / found.path).mkdir(found.stat.st_mode & 0o777 | 0o700)
        else:
            shutil.copy2(root / found.path, target / found.path, follow_symlinks=False)
    files.sync_all(target)


def copy_with_databases_of(other: Path, names: Collection[str], root: Path, target: Path) -> None:
    """Copy `root`, but move these databases in from the directory `other`, where it has them."""
    copy_tree(root, target, names)
    for name in [found.path for found in walk(other) if found.is_file and found.path in names]:
        files.publish(other / name, target / name)
