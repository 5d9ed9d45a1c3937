"""A read-only view of the file system. Landlock alone does not refuse chmod, chown or utime."""

import os
import struct
from collections.abc import Collection, Iterable

from .kernel import call

_NEW_USERS, _NEW_MOUNTS, _NEW_IPC = 0x10000000, 0x20000, 0x08000000
_BIND, _RECURSIVE = 0x1000, 0x4000
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
SHARED_MEMORY = "/dev/shm"


def freeze_all() -> None:
    """It keeps its user and group. Its shared memory is its own from here on."""
    user, group = os.geteuid(), os.getegid()
    call("unshare", _NEW_USERS | _NEW_MOUNTS | _NEW_IPC)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, content in maps.items():
        write(f"/proc/self/{name}", content)
    _change(b"/", _AT_RECURSIVE, add=_READ_ONLY)
    call("mount", b"tmpfs", SHARED_MEMORY.encode(), b"tmpfs", 0, b"size=64m")


def arrange(covered: Iterable[str], thawed: Collection[str], shown: Iterable[str] = ()) -> None:
    """Make some directories look empty, and others writable again, even below those.

    An older Landlock lets a process connect to any unix socket, so those are put out of sight.
    What is `shown` stays in sight, and read-only.
    """
    wanted = filter(os.path.isdir, (*shown, *thawed))
    originals = {path: os.open(path, os.O_PATH) for path in wanted}
    for path in covered:
        call("mount", b"tmpfs", os.fsencode(path), b"tmpfs", 0, b"size=4k")
    for path, original in originals.items():
        os.makedirs(path, exist_ok=True)
        source, target = b"/proc/self/fd/%d" % original, os.fsencode(path)
        call("mount", source, target, None, _BIND | _RECURSIVE, None)
        if path in thawed:
            _change(target, 0, remove=_READ_ONLY)
        os.close(original)


def thaw_for(pid: int, paths: Collection[str]) -> None:
    """In the view of another process, which this one then shares."""
    call("setns", os.pidfd_open(pid), _NEW_USERS | _NEW_MOUNTS)
    arrange((), paths)


def write(path: str, content: str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, content.encode())
    finally:
        os.close(descriptor)


def _change(path: bytes, flags: int, add: int = 0, remove: int = 0) -> None:
    change = struct.pack("QQQQ", add, remove, 0, 0)
    call("syscall", _MOUNT_SETATTR, _AT_FDCWD, path, flags, change, len(change))
