"""A read-only view of the file system. Landlock alone does not refuse chmod, chown or utime."""

import os
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from .kernel import NEW_IPC, NEW_MOUNTS, NEW_USERS, call, pidfd_open

_BIND, _RECURSIVE = 0x1000, 0x4000
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_CLONE, _FROM_DESCRIPTOR, _READ_ONLY = 1, 0x4, 1
SHARED_MEMORY = "/dev/shm"


def freeze_all() -> None:
    """Give this process a read-only view of every mount, and a /dev/shm of its own."""
    take_own_users(NEW_MOUNTS | NEW_IPC)
    _change(b"/", _AT_RECURSIVE, add=_READ_ONLY)
    call("mount", b"tmpfs", SHARED_MEMORY.encode(), b"tmpfs", 0, b"size=64m")


def take_own_users(other_namespaces: int = 0) -> None:
    user, group = os.geteuid(), os.getegid()
    call("unshare", NEW_USERS | other_namespaces)
    keep_ids("/proc/self", user, group)


def take_own_view() -> None:
    """Give this process a copy of its mounts, in which the kernel locks what is read-only."""
    call("unshare", NEW_USERS | NEW_MOUNTS | NEW_IPC)


def keep_ids(process: str, user: int, group: int, within: int | None = None) -> None:
    """Map a process's user and group into its new namespace, where it is nobody until then.

    `process` is its directory in /proc.
    """
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, content in maps.items():
        write(f"{process}/{name}", content, within)


def arrange(covered: Iterable[str], writable: Collection[str], shown: Iterable[str]) -> None:
    """Make some directories look empty, and others writable again, even below those.

    An older Landlock lets a process connect to any unix socket, so those are put out of sight.
    What is `shown` stays in sight, and read-only.
    """
    wanted = filter(os.path.isdir, (*shown, *writable))
    originals = {path: os.open(path, os.O_PATH) for path in wanted}
    with _covering(covered):
        for path, original in originals.items():
            os.makedirs(path, exist_ok=True)
            source, target = b"/proc/self/fd/%d" % original, os.fsencode(path)
            call("mount", source, target, None, _BIND | _RECURSIVE, None)
            if path in writable:
                _change(target, 0, remove=_READ_ONLY)
            os.close(original)


def hide(paths: Iterable[str]) -> None:
    with _covering(filter(os.path.isdir, paths)):
        pass


def enter(process: int, *, with_its_users: bool = False) -> None:
    """Share the view of a process, given as a descriptor."""
    call("setns", process, NEW_MOUNTS | NEW_USERS * with_its_users)


def make_writable_for(pid: int, paths: Iterable[str], covered: Iterable[str]) -> None:
    """Carry writable copies from this view, where nothing is locked, into another's.

    Links are followed here and never there, where the other could plant one in a cover.
    """
    with ExitStack() as opened:
        copies = {}
        for path in map(os.fsencode, map(os.path.realpath, paths)):
            copies[path] = call("syscall", _OPEN_TREE, _AT_FDCWD, path, _CLONE | _AT_RECURSIVE)
            opened.callback(os.close, copies[path])
            _change(b"", _AT_EMPTY_PATH, remove=_READ_ONLY, within=copies[path])
        opened.callback(os.close, process := pidfd_open(pid))
        enter(process)
        with _covering(covered):
            for path, copy in copies.items():
                os.makedirs(path, exist_ok=True)
                call("syscall", _MOVE_MOUNT, copy, b"", _AT_FDCWD, path, _FROM_DESCRIPTOR)


def write(path: str, content: str, within: int | None = None) -> None:
    descriptor = os.open(path, os.O_WRONLY, dir_fd=within)
    try:
        os.write(descriptor, content.encode())
    finally:
        os.close(descriptor)


@contextmanager
def _covering(paths: Iterable[str]) -> Iterator[None]:
    """Make each path look empty. Mount points can be made there until the block ends."""
    with ExitStack() as covers:
        for path in paths:
            call("mount", b"tmpfs", os.fsencode(path), b"tmpfs", 0, b"size=4k")
            covers.callback(os.close, cover := os.open(path, os.O_PATH))
            covers.callback(_change, b"", _AT_EMPTY_PATH, add=_READ_ONLY, within=cover)
        yield


def _change(
    path: bytes, flags: int, add: int = 0, remove: int = 0, within: int = _AT_FDCWD
) -> None:
    change = struct.pack("QQQQ", add, remove, 0, 0)
    call("syscall", _MOUNT_SETATTR, within, path, flags, change, len(change))
