"""Builds a directory from names that cannot be trusted, such as an archive's."""

import gzip
import lzma
import os
import shutil
import sys
import tarfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from carlos.base import files
from carlos.model.errors import BadInput, TooLarge

_BAD_COMPRESSION = (zlib.error, gzip.BadGzipFile, lzma.LZMAError)
_BAD_ARCHIVE = (tarfile.TarError, EOFError, KeyError, ValueError, OverflowError, *_BAD_COMPRESSION)
_ARCHIVE_STARTS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", bytes(tarfile.BLOCKSIZE))
_FLUSHED_ONE_BY_ONE = 200  # for more files, one flush of the whole file system is quicker


class TreeWriter:
    """Writes a directory tree.

    Parents come first and links last, so nothing is written through a link.
    """

    def __init__(self, root: Path) -> None:
        root.mkdir(mode=0o700)
        self._root = root
        self._directories = {root: 0o700}
        self._links: dict[Path, str] = {}
        self._files = 0

    def directory(self, name: str, mode: int) -> None:
        path = self._place(name)
        path.mkdir(exist_ok=True)
        self._directories[path] = mode & 0o777 | 0o700

    def link(self, name: str, target: str) -> None:
        self._links[self._place(name)] = target

    @contextmanager
    def file(self, name: str, mode: int, modified: float) -> Iterator[BinaryIO]:
        with (path := self._place(name)).open("xb") as file:
            yield file
            file.flush()
            path.chmod(mode & 0o777 | 0o400)
            os.utime(path, (modified, modified))
            self._files += 1
            if self._files <= _FLUSHED_ONE_BY_ONE:
                os.fsync(file.fileno())

    def finish(self) -> None:
        for path, target in self._links.items():
            path.symlink_to(target)
        for path, mode in self._directories.items():
            path.chmod(mode)
            if self._files <= _FLUSHED_ONE_BY_ONE:
                files.sync(path)
        if self._files > _FLUSHED_ONE_BY_ONE:
            files.sync_all(self._root)

    def _place(self, name: str) -> Path:
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts:
            raise BadInput(f"{name!r} reaches outside its directory")
        if sys.platform == "win32" and {"\\", ":"} & set(name):  # either could lead outside
            raise BadInput(f"Windows cannot have a file named {name!r}", "download a .tar file")
        path = self._root / relative
        if relative.parts and path.parent not in self._directories:
            for parent in reversed(relative.parents):
                if self._root / parent not in self._directories:
                    self.directory(str(parent), 0o755)
        return path


def is_archive(head: bytes) -> bool:
    """Whether a file's first block is that of a tar file, or of a compressed file."""
    return head.startswith(_ARCHIVE_STARTS) or head.startswith(b"ustar", 257)


def unpack(archive: Path, root: Path, most_bytes: float = inf, most_entries: float = inf) -> None:
    """Unpack a tar file, compressed or not, of files, directories and links.

    One that is over a limit is refused before anything is written.
    """
    writer, size = TreeWriter(root), 0
    try:
        with tarfile.open(archive) as tar:
            for count, member in enumerate(tar, 1):
                size += max(member.size, tarfile.BLOCKSIZE)
                if size > most_bytes:
                    raise TooLarge(f"the archive unpacks to over {most_bytes / 2**30:.3g} GiB")
                if count > most_entries:
                    raise TooLarge(f"the archive holds over {most_entries:,} files and folders")
            # The library takes a cut between two members for the end.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError
            for member in tar:
                _unpack_member(tar, member, writer)
        writer.finish()
    except _BAD_ARCHIVE:
        raise BadInput("the archive is cut short, damaged or not a tar file") from None
    except (FileExistsError, NotADirectoryError) as error:
        name = os.path.relpath(error.filename2 or error.filename, root)
        raise BadInput(f"the archive holds {name!r} twice, or files behind a link") from None


def peek(
    archive: Path, name: str, most_read: int, most_bytes: float, most_entries: float
) -> bytes | None:
    """The start of one file in a tar file, if it is there. Any damage is left for `unpack`."""
    passed = 0
    with suppress(*_BAD_ARCHIVE, RecursionError), tarfile.open(archive) as tar:
        for count, member in enumerate(tar, 1):
            passed += max(member.size, tarfile.BLOCKSIZE)
            if passed > most_bytes or count > most_entries:
                break
            if os.path.normpath(member.name) == name and (content := tar.extractfile(member)):
                return content.read(most_read)
    return None


def _unpack_member(tar: tarfile.TarFile, member: tarfile.TarInfo, writer: TreeWriter) -> None:
    if member.isdir():
        writer.directory(member.name, member.mode)
    elif member.issym():
        writer.link(member.name, member.linkname)
    elif member.isreg() and (content := tar.extractfile(member)):
        with writer.file(member.name, member.mode, member.mtime or time.time()) as file:
            shutil.copyfileobj(content, file)
    else:
        raise BadInput(
            f"{member.name!r} in the archive is not a file, a directory or a symbolic link",
            "for a hard link, pass --hard-dereference to tar",
        )
