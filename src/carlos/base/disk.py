"""Room on a disk, of which the box keeps some back so that every instance can still be saved."""

import errno
import os
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from carlos.model.sizes import format_size

_MOST_KEPT_BACK = 2 * 10**9
_BLOCK = 512
_SMALLEST_FILE = 4096  # as an empty one takes an inode too


class Room(NamedTuple):
    free: int
    kept_back: int
    per_inode: int = 0  # the disk's size for each
    lacks_inodes: bool = False  # more than bytes

    @classmethod
    def at(cls, path: Path) -> "Room":
        """No larger a share of the disk counts as free than is free of its inodes."""
        disk = os.statvfs(path)
        size, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        kept_back = min(size // 4, _MOST_KEPT_BACK)
        if not disk.f_files:  # some file systems, such as btrfs, count none
            return cls(free, kept_back)
        of_inodes = size * disk.f_favail // disk.f_files
        return cls(min(free, of_inodes), kept_back, size // disk.f_files, of_inodes < free)

    def as_space_taken(self, room: int) -> int:
        """The least by which `space_taken` grows when this much of `free` goes."""
        is_less = self.lacks_inodes and self.per_inode > _SMALLEST_FILE
        return room * _SMALLEST_FILE // self.per_inode if is_less else room

    @property
    def is_short(self) -> bool:
        return self.free < self.kept_back


def require_room(path: Path, size: int, so_far: int = 0) -> None:
    """Raise OSError if a large copy of one instance's data would leave the others no room."""
    free, kept_back, *_ = Room.at(path)
    if so_far + size > kept_back / 8 and free - size < kept_back / 2:
        raise OSError(errno.ENOSPC, f"the disk has only {format_size(free)} free")


def space_taken(directories: Collection[Path], pids: Iterable[int] = ()) -> int:
    """The bytes in these directories, and in deleted files that these processes hold open."""
    sizes: dict[tuple[int, int], int] = {}
    waiting = list(map(str, directories))
    devices = set()
    while waiting:
        with suppress(OSError), os.scandir(_made_readable(waiting.pop())) as entries:
            for entry in entries:
                with suppress(OSError):
                    found = entry.stat(follow_symlinks=False)
                    size = max(found.st_blocks * _BLOCK, _SMALLEST_FILE)
                    sizes[found.st_dev, found.st_ino] = size
                    waiting += [entry.path] * stat.S_ISDIR(found.st_mode)
    for directory in directories:
        with suppress(OSError):
            devices.add(directory.stat().st_dev)
    for pid in pids:
        with suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    if not (found := descriptor.stat()).st_nlink and found.st_dev in devices:
                        sizes[found.st_dev, found.st_ino] = found.st_blocks * _BLOCK
    return sum(sizes.values())


def _made_readable(directory: str) -> str:
    """Give its owner back the right to list it, as its files could otherwise grow unseen."""
    if not os.access(directory, os.R_OK | os.X_OK):
        handle = os.open(directory, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            Path(f"/proc/self/fd/{handle}").chmod(stat.S_IMODE(os.fstat(handle).st_mode) | 0o500)
        finally:
            os.close(handle)
    return directory
