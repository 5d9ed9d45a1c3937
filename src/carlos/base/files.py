"""File writes that are whole or absent after a power cut, and the check of a format's version."""

import ctypes
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from carlos.model.errors import CarlosError


def new_id() -> str:
    return secrets.token_hex(8)


def sync(path: Path) -> None:
    """Flush a file, or a directory's entries."""
    if sys.platform == "win32":  # where only the commands run, and a directory cannot be opened
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_all(path: Path) -> None:
    """Flush the file system that holds `path`, which beats an fsync for each of many files."""
    if sys.platform != "linux":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        ctypes.CDLL(None).syncfs(descriptor)
    finally:
        os.close(descriptor)


def make_directory(path: Path) -> None:
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync(path.parent)


def publish(finished: Path, path: Path) -> None:
    """Give a finished file or directory its real name."""
    sync(finished)
    make_directory(path.parent)
    finished.replace(path)
    sync(path.parent)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that only its owner can read, which takes the place of `path` on success."""
    make_directory(path.parent)
    partial = path.with_name(f".partial-{new_id()}")
    try:
        partial.touch(mode=0o600, exist_ok=False)
        with partial.open("wb") as file:
            yield file
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def remove_tree(path: Path) -> None:
    """Remove a directory if it exists, even where an app made parts of it read-only."""
    if path.is_symlink() or not path.is_dir():
        return path.unlink(missing_ok=True)
    path.chmod(0o700)
    for parent, directories, _ in os.walk(path):
        for directory in (Path(parent, name) for name in directories):
            if not directory.is_symlink():
                directory.chmod(0o700)
    return shutil.rmtree(path)


class NewerFormat(CarlosError):
    code = "newer_format"


def require_known_format(what: object, found: int, known: int) -> None:
    """Refuse a format that is newer than this version knows, so that it is not misread."""
    if found > known:
        raise NewerFormat(
            f"{what} has format {found}, and this carlos reads up to {known}", "upgrade carlos"
        )
