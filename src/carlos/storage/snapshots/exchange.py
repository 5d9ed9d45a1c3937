"""Data as people hand it in and take it away: one SQLite file, or a tar of a directory."""

import shutil
import tarfile
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from carlos.base import files, trees
from carlos.base.layout import DATABASE_NAME
from carlos.base.progress import Stage
from carlos.model.errors import Damaged, NotFound
from carlos.model.names import MAX_RELEASE_ENTRIES
from carlos.model.snapshots import Contents
from carlos.storage.snapshots import databases
from carlos.storage.snapshots.examine import is_vital, settle
from carlos.storage.snapshots.tree import COMPANIONS, Found, walk

Copier = Callable[[Path, str, Path], None]  # makes one file of a database that may be in use


def export_database(path: Path, target: Path, copy: Copier = databases.back_up) -> None:
    """One checked file that needs no WAL, from a database that may be in use."""
    if path.is_symlink() or not path.is_file():
        raise NotFound(f"there is no {path.name}", "--dir takes the whole data directory")
    Stage("copying")
    copy(path, path.name, target)
    databases.check(target, path.name)


def export_directory(root: Path, target: Path, copy: Copier = databases.back_up) -> None:
    Stage("packing")
    companions: set[str] = set()
    duplicate = target.with_name(f"{target.name}.database")
    with tarfile.open(target, "w") as tar:
        for found in walk(root):
            if found.path in companions:
                continue
            if _copied_as_database(root, found, duplicate, copy):
                companions.update(found.path + suffix for suffix in COMPANIONS)
                with duplicate.open("rb") as file:
                    tar.addfile(_member(found, duplicate.stat().st_size), file)
            elif found.is_file:
                with suppress(FileNotFoundError), found.open() as file:
                    tar.addfile(_member(found, found.stat.st_size), file)
            else:
                tar.addfile(_member(found, 0))
            duplicate.unlink(missing_ok=True)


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


def _copied_as_database(root: Path, found: Found, duplicate: Path, copy: Copier) -> bool:
    """A damaged one travels as it is."""
    with suppress(Damaged, FileNotFoundError):
        if found.is_database():
            copy(root / found.path, found.path, duplicate)
            return True
    return False


def _member(found: Found, size: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(found.path)
    member.size, member.mode, member.mtime = size, found.stat.st_mode & 0o777, found.stat.st_mtime
    if found.is_directory:
        member.type = tarfile.DIRTYPE
    elif found.is_link:
        member.type, member.linkname = tarfile.SYMTYPE, found.target()
    return member
