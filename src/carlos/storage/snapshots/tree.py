"""Walking a data directory without ever following a link out of it."""

import hashlib
import os
import stat
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader, FileIO
from pathlib import Path

from carlos.base.layout import DATABASE_NAME, HOME_NAME

SQLITE_MAGIC = b"SQLite format 3\0"
LOGS = ("-wal", "-journal")
COMPANIONS = (*LOGS, "-shm")
CACHE = f"{HOME_NAME}/.cache"
_LOCK = struct.Struct("hhqqi4x")
_SQLITE_SHARED_BYTES = 0x40000002, 510  # a writer locks these while it changes the file
if sys.platform == "win32":  # where the commands read a member's own database, and walk nothing
    PLAIN_FILE = _DIRECTORY = os.O_RDONLY
else:
    import fcntl

    PLAIN_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    _DIRECTORY = os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECTORY

OnDirectory = Callable[[int, str], None]  # is given an open directory, and its path with a slash


@dataclass(slots=True)
class Found:
    """One entry of a walk. It is usable only until the walk moves on and closes `parent`."""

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

    def open(self) -> BufferedReader:
        return BufferedReader(FileIO(os.open(self.name, PLAIN_FILE, dir_fd=self.parent)))

    def read(self, most: int) -> bytes:
        """The file's first bytes. For a small file this is quicker than `open`."""
        descriptor = os.open(self.name, PLAIN_FILE, dir_fd=self.parent)
        try:
            return os.read(descriptor, most)
        finally:
            os.close(descriptor)

    def target(self) -> str:
        return os.readlink(self.name, dir_fd=self.parent)

    def is_database(self) -> bool:
        return self.page_size() is not None

    def page_size(self) -> int | None:
        if not self.is_file:
            return None
        header = self.read(18)
        size = int.from_bytes(header[16:])
        return (65536 if size <= 1 else size) if header.startswith(SQLITE_MAGIC) else None

    @property
    def is_transient(self) -> bool:
        """Whether it is a file that a mere reader of a database makes, and that holds no data."""
        if self.name.endswith(LOGS):
            return not self.stat.st_size
        database = self.name.removesuffix("-shm")
        return database != self.name and os.access(database, os.F_OK, dir_fd=self.parent)

    def is_torn(self) -> bool:
        """Whether SQLite is writing this database with no journal on disk that could undo that.

        This asks about the lock, and does not take it.
        """
        if self.log_size():
            return False
        with self.open() as file:
            wanted = _LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, *_SQLITE_SHARED_BYTES, 0)
            held: int = _LOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, wanted))[0]
        return held == fcntl.F_WRLCK

    def log_size(self, suffixes: tuple[str, ...] = LOGS) -> int:
        """How much of a database lies in its WAL or rollback journal."""
        size = 0
        for suffix in suffixes:
            with suppress(OSError):
                size += os.lstat(self.name + suffix, dir_fd=self.parent).st_size
        return size


def walk(root: Path, on_directory: OnDirectory | None = None) -> Iterator[Found]:
    """Files, directories and links by name, parents first. A missing root is empty.

    The app's ~/.cache is left out, and so is a home directory that holds nothing else.
    `on_directory` is called before each directory is listed.
    """
    if root.is_dir():
        yield from _walk(os.open(root, os.O_RDONLY), "", on_directory)


def _walk(directory: int, prefix: str, on_directory: OnDirectory | None) -> Iterator[Found]:
    try:
        if on_directory:
            on_directory(directory, prefix)
        for name in sorted(os.listdir(directory)):
            try:
                found = Found(prefix + name, directory, name, os.lstat(name, dir_fd=directory))
                if found.path == CACHE:
                    continue
                if found.is_file or found.is_link:
                    yield found
                elif found.is_directory:
                    if not (found.path == HOME_NAME and _is_unused_home(found)):
                        yield found
                    inner = os.open(name, _DIRECTORY, dir_fd=directory)
                    yield from _walk(inner, f"{found.path}/", on_directory)
            except FileNotFoundError:  # a running app removes files
                continue
    finally:
        os.close(directory)


@contextmanager
def find(root: Path, path: str) -> Iterator[Found | None]:
    """What is at one path, reached through no link. None if there is nothing."""
    *parents, name = path.split("/")
    with ExitStack() as opened:
        try:
            opened.callback(os.close, directory := os.open(root, os.O_RDONLY))
            for parent in parents:
                opened.callback(
                    os.close, directory := os.open(parent, _DIRECTORY, dir_fd=directory)
                )
            found = Found(path, directory, name, os.lstat(name, dir_fd=directory))
        except (FileNotFoundError, NotADirectoryError):
            found = None
        yield found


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
        has_logs |= found.name.endswith(LOGS)
        if found.is_transient:
            continue
        digest.update(os.fsencode(f"{found.path}\0{found.is_directory or found.stamp}\0"))
        if not found.is_directory:
            has_files, size = True, size + found.stat.st_size
        if found.path == DATABASE_NAME and (page_size := found.page_size()):
            has_database = found.stat.st_size > page_size
    return Survey(digest.hexdigest(), size, has_files, has_database, has_logs)


def _is_unused_home(found: Found) -> bool:
    if not found.is_directory:
        return False
    home = os.open(found.name, _DIRECTORY, dir_fd=found.parent)
    try:
        return set(os.listdir(home)) <= {".cache"}  # noqa: PTH208
    finally:
        os.close(home)
