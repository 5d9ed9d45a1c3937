"""Data as people take it away or hand it in: one SQLite file, or a tar of a directory.

The commands use this too, so it imports nothing that only a box has.
"""

import tarfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from carlos.base.progress import Stage
from carlos.model.errors import Damaged, NotFound
from carlos.storage.snapshots import databases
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
