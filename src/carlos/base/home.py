"""Taking a data directory for one box, and finding the box that has it."""

import fcntl
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from carlos.base import files
from carlos.base.files import require_known_format
from carlos.base.layout import Layout
from carlos.model.errors import CarlosError, Conflict

FORMAT = 1
_RESERVE = 4 * 2**20


@contextmanager
def occupy(layout: Layout, held: int | None = None) -> Iterator[int]:
    """Hold the directory until the block ends or this process dies. Yields the lock's descriptor.

    `held` is that descriptor after a reload.
    """
    files.make_directory(layout.box)
    with os.fdopen(held, "a") if held else layout.lock.open("a") as lock:
        try:
            os.lockf(lock.fileno(), os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            raise _occupied(layout) from None
        check_format(layout)
        layout.reserve.unlink(missing_ok=True)
        if not held:
            layout.address.unlink(missing_ok=True)
        files.remove_tree(layout.incoming)
        files.make_directory(layout.incoming)
        yield lock.fileno()


def keep_reserve(layout: Layout) -> None:
    """Reserve some disk space, so that a start or a purge can be recorded on a full disk."""
    if shutil.disk_usage(layout.box).free > 2 * _RESERVE:
        with suppress(OSError), layout.reserve.open("ab") as file:
            os.posix_fallocate(file.fileno(), 0, _RESERVE)


@contextmanager
def using_reserve(layout: Layout) -> Iterator[None]:
    layout.reserve.unlink(missing_ok=True)
    try:
        yield
    finally:
        keep_reserve(layout)


def refuse_if_occupied(layout: Layout) -> None:
    if _is_occupied(layout):
        raise _occupied(layout)


def running_console(layout: Layout) -> str | None:
    """The URL of the box that is running on this directory.

    None if there is none, because a dead box's port may be another program's by now.
    """
    return layout.address.read_text() if _is_occupied(layout) and layout.address.exists() else None


def _is_occupied(layout: Layout) -> bool:
    if not layout.lock.exists():
        return False
    with layout.lock.open() as lock:
        try:
            os.lockf(lock.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
    return False


def _occupied(layout: Layout) -> Conflict:
    return Conflict(f"another box is running on {layout.root}", "stop it, or pass another --data")


def operator_token(layout: Layout) -> str:
    if not layout.operator_token.exists():
        files.write(layout.operator_token, secrets.token_urlsafe(32).encode())
    token = layout.operator_token.read_text().strip()
    if not token:
        raise CarlosError(f"{layout.operator_token} is empty", "delete it to get a new token")
    return token


@contextmanager
def socket_directory(layout: Layout, kept: Collection[str] = ()) -> Iterator[Path]:
    """A private directory under /tmp, because a socket's path is limited to about 104 bytes.

    It has the same name at each start if it can, since apps store paths that begin with $HOME.
    After a reload, the sockets named in `kept` stay in it.
    """
    if kept:
        path = layout.sockets.readlink()
        for entry in path.iterdir():
            if entry.name not in kept:
                files.remove_tree(entry)
    else:
        _remove_socket_directory(layout)
        layout.sockets.symlink_to(path := _make_socket_directory(layout))
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)  # also tells systemd-tmpfiles to leave it alone
    try:
        yield path
    finally:
        os.close(descriptor)
        _remove_socket_directory(layout)


def _make_socket_directory(layout: Layout) -> Path:
    path = Path("/tmp", f"carlos-{hashlib.sha256(bytes(layout.root)).hexdigest()[:8]}")
    try:
        path.mkdir(0o700)
    except FileExistsError:
        return Path(tempfile.mkdtemp(prefix="carlos-", dir="/tmp"))
    return path


def _remove_socket_directory(layout: Layout) -> None:
    if not layout.sockets.is_symlink():
        files.remove_tree(layout.sockets)  # a copy of the data directory may have followed the link
        return
    path = layout.sockets.readlink()
    layout.sockets.unlink()
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except OSError:
        return
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        files.remove_tree(path)
    except BlockingIOError:
        pass  # the link came with a copy of a running box's directory
    finally:
        os.close(descriptor)


def check_format(layout: Layout) -> None:
    if not layout.format.exists():
        files.write(layout.format, f"{FORMAT}\n".encode())
    text = layout.format.read_text(errors="replace").strip()
    if not text.isdecimal():
        raise CarlosError(f"{layout.format} is not a carlos format file", "pass another --data")
    require_known_format(layout.root, int(text), FORMAT)
