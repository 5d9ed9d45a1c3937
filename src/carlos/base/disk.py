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


class Room(NamedTuple):
    free: int
    kept_back: int

    @classmethod
    def at(cls, path: Path) -> "Room":
        disk = os.statvfs(path)
        kept_back = min(disk.f_blocks * disk.f_frsize // 4, _MOST_KEPT_BACK)
        return cls(disk.f_bavail * disk.f_frsize, kept_back)

    @property
    def is_short(self) -> bool:
        return self.free < self.kept_back


def require_room(path: Path, size: int, so_far: int = 0) -> None:
    """Raise OSError if a large copy of one instance's data would leave the others no room."""
    free, kept_back = Room.at(path)
    if so_far + size > kept_back / 8 and free - size < kept_back / 2:
        raise OSError(errno.ENOSPC, f"the disk has only {format_size(free)} free")


def space_taken(directories: Collection[Path], pids: Iterable[int] = ()) -> int:
    """The bytes in these directories, and in deleted files that these processes hold open."""
    sizes: dict[tuple[int, int], int] = {}
    waiting = list(map(str, directories))
    devices = set()
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                with suppress(OSError):
                    found = entry.stat(follow_symlinks=False)
                    sizes[found.st_dev, found.st_ino] = found.st_blocks * _BLOCK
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
