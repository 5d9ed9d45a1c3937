"""Walking a data directory without ever following a link out of it."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from carlos.base.layout import DATABASE_NAME, HOME_NAME

SQLITE_MAGIC = b"SQLite format 3\0"
LOGS = ("-wal", "-journal")
COMPANIONS = (*LOGS, "-shm")
_CACHE = f"{HOME_NAME}/.cache"


@dataclass(frozen=True)
class Found:
    """Good until the walk moves on, since `parent` is its open directory."""

    path: str
    parent: int
    name: str
    stat: os.stat_result

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.stat.st_mode)

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.stat.st_mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.stat.st_mode)

    @property
    def stamp(self) -> str:
        """Changes with any write. Unlike mtime, ctime cannot be set back."""
        it = self.stat
        changed = 0 if self.name.endswith(LOGS) else it.st_ctime_ns  # root's SQLite chowns a log
        return f"{it.st_ino}:{it.st_size}:{it.st_mtime_ns}:{changed}"

    def open(self) -> BinaryIO:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        return os.fdopen(os.open(self.name, flags, dir_fd=self.parent), "rb")

    def target(self) -> str:
        return os.readlink(self.name, dir_fd=self.parent)

    def is_database(self) -> bool:
        return self.page_size() is not None

    def page_size(self) -> int | None:
        if not self.is_file:
            return None
        with self.open() as file:
            header = file.read(18)
        size = int.from_bytes(header[16:])
        return (65536 if size <= 1 else size) if header.startswith(SQLITE_MAGIC) else None

    def log_size(self, suffixes: tuple[str, ...] = LOGS) -> int:
        """How much of a database lies in its WAL or rollback journal."""
        size = 0
        for suffix in suffixes:
            with suppress(OSError):
                size += os.lstat(self.name + suffix, dir_fd=self.parent).st_size
        return size


def walk(root: Path) -> Iterator[Found]:
    """Files, directories and links by name, parents first. A missing root is empty.

    The app's ~/.cache is left out, and so is a home directory that holds nothing else.
    """
    if root.is_dir():
        yield from _walk(os.open(root, os.O_RDONLY), "")


def _walk(directory: int, prefix: str) -> Iterator[Found]:
    try:
        for name in sorted(os.listdir(directory)):
            with suppress(FileNotFoundError):  # a running app removes files
                found = Found(prefix + name, directory, name, os.lstat(name, dir_fd=directory))
                if found.path == _CACHE or (found.path == HOME_NAME and _is_unused_home(found)):
                    continue
                if found.is_file or found.is_link:
                    yield found
                elif found.is_directory:
                    yield found
                    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECTORY
                    yield from _walk(os.open(name, flags, dir_fd=directory), f"{found.path}/")
    finally:
        os.close(directory)


@dataclass(frozen=True)
class Survey:
    """What can be told without reading the data, so its cost does not grow with a database."""

    fingerprint: str
    size: int
    has_files: bool
    has_database: bool  # the main one, with something in it
    has_logs: bool


def survey(root: Path) -> Survey:
    digest, size = hashlib.sha256(), 0
    has_files = has_database = has_logs = False
    for found in walk(root):
        is_log = found.name.endswith(LOGS)
        has_logs |= is_log
        if _is_shared_memory(found):
            continue  # a mere reader makes these,
        if is_log and not found.stat.st_size:
            continue  # and these
        digest.update(os.fsencode(f"{found.path}\0{found.is_directory or found.stamp}\0"))
        if not found.is_directory:
            has_files, size = True, size + found.stat.st_size
        if found.path == DATABASE_NAME and (page_size := found.page_size()):
            has_database = found.stat.st_size > page_size
    return Survey(digest.hexdigest(), size, has_files, has_database, has_logs)


def _is_unused_home(found: Found) -> bool:
    if not found.is_directory:
        return False
    home = os.open(found.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=found.parent)
    try:
        return set(os.listdir(home)) <= {".cache"}  # noqa: PTH208
    finally:
        os.close(home)


def _is_shared_memory(found: Found) -> bool:
    database = found.name.removesuffix("-shm")
    return database != found.name and os.access(database, os.F_OK, dir_fd=found.parent)
