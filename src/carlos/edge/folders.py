"""Finds and reads the files in a release's static folders. Every call blocks.

A build is not trusted, and may have left links, pipes and devices. So a path is first opened
without being read, and the kernel then says where it has led.
"""

import errno
import mimetypes
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePath

from xxhash import xxh3_128

from carlos.model import procfile, project_file

PIECE = 256 * 1024  # a larger file is not held in memory
CODINGS = {b"br": ".br", b"gzip": ".gz"}  # the better one first

_LARGEST_HASHED = 16 * 2**20
_NOT_THERE = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES}
_PROJECTS_OWN = (procfile.NAME, project_file.NAME)
# Python's table lacks these or has older names, depending on its version.
_TYPES = {
    ".atom": "application/atom+xml",
    ".avif": "image/avif",
    ".br": "application/octet-stream",
    ".epub": "application/epub+zip",
    ".flac": "audio/flac",
    ".gz": "application/gzip",
    ".ics": "text/calendar",
    ".js": "text/javascript",
    ".m4a": "audio/mp4",
    ".map": "application/json",
    ".md": "text/markdown",
    ".mjs": "text/javascript",
    ".ogg": "audio/ogg",
    ".otf": "font/otf",
    ".rss": "application/rss+xml",
    ".ttf": "font/ttf",
    ".webp": "image/webp",
    ".woff": "font/woff",
    ".woff2": "font/woff2",
    ".xhtml": "application/xhtml+xml",
    ".xml": "application/xml",
}


@dataclass(frozen=True, slots=True)
class Content:
    """One file on disk."""

    path: Path
    identity: tuple[int, int, int]
    size: int
    etag: bytes
    data: bytes | None  # of a small one


@dataclass(frozen=True, slots=True)
class File:
    type: bytes
    plain: Content
    compressed: dict[bytes, Content]  # by coding

    @property
    def bytes_held(self) -> int:
        return sum(len(one.data or b"") for one in (self.plain, *self.compressed.values()))


def real_folder(root: str, folder: str) -> Path | None:
    """Where a static folder is, unless it is missing or a link out of the release."""
    top, path = Path(root).resolve(), Path(os.path.realpath(Path(root, folder)))
    with _located(path) as link:
        return path if link and link.is_dir() and path.is_relative_to(top) else None


def find(root: str, folder: str, name: str) -> File | None:
    """The file with this name in a folder of the release at `root`, if it may be served."""
    if is_hidden(name) or (inside := real_folder(root, folder)) is None:
        return None
    private = [Path(os.path.realpath(Path(root, own))) for own in _PROJECTS_OWN]
    if (plain := _content(inside, name, private)) is None:
        return None
    others = {coding: _content(inside, name + end, private) for coding, end in CODINGS.items()}
    return File(_type_of(name), plain, {coding: one for coding, one in others.items() if one})


def is_hidden(name: str) -> bool:
    """Whether a path in a folder has a part that starts with a dot, but for a first .well-known."""
    return "/." in f"/{name}".replace("/.well-known/", "/", name.startswith(".well-known/"))


def read(content: Content, offset: int, size: int) -> bytes:
    """Read a piece of a large file. It is empty if that file is no longer there."""
    with _located(content.path) as link:
        if link is None or _identity(link.stat()) != content.identity:
            return b""
        with link.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)


def _content(folder: Path, name: str, private: list[Path]) -> Content | None:
    with _located(folder / name) as link:
        if link is None or not stat.S_ISREG((facts := link.stat()).st_mode):
            return None
        path = link.readlink()
        if path in private or not path.is_relative_to(folder) or not os.access(link, os.R_OK):
            return None
        if is_hidden(str(path.relative_to(folder))):
            return None
        size = facts.st_size
        if size > _LARGEST_HASHED:
            data = f"{path} {size} {facts.st_mtime_ns}".encode(errors="replace")
        else:
            with link.open("rb") as file:
                data = file.read(size)
            size = len(data)
    etag = b'"%b"' % xxh3_128(data).hexdigest().encode()
    return Content(path, _identity(facts), size, etag, data if size <= PIECE else None)


@contextmanager
def _located(path: Path) -> Iterator[Path | None]:
    """A name that stays with the file that `path` leads to now, or None if there is none."""
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError as error:
        if error.errno not in _NOT_THERE:
            raise
        descriptor = None
    try:
        yield None if descriptor is None else Path(f"/proc/self/fd/{descriptor}")
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _identity(facts: os.stat_result) -> tuple[int, int, int]:
    return facts.st_dev, facts.st_ino, facts.st_size


def _type_of(name: str) -> bytes:
    found = _types().get(PurePath(name).suffix.lower(), "application/octet-stream")
    return found.encode() + b"; charset=utf-8" * found.startswith("text/")


@cache
def _types() -> dict[str, str]:
    """The types by suffix. The machine's own tables are left out, so that all boxes agree."""
    return mimetypes.MimeTypes().types_map[True] | _TYPES
