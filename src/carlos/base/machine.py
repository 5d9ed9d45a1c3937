"""This machine's memory, descriptors, boot and programs, and the tuning of its allocator."""

import ctypes
import os
import re
import subprocess
import time
from pathlib import Path

from carlos.model.errors import CarlosError

_TIMEOUT = 10
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MIB = 1024 * 1024


def memory_is_below(size: int) -> bool:
    try:
        found = re.search(rb"MemAvailable: +(\d+)", Path("/proc/meminfo").read_bytes())
    except OSError:  # out of descriptors, which says nothing of memory
        return False
    return found is not None and int(found[1]) * 1024 < size


def has_spare_descriptor() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return False
    return True


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def place_of(directory: Path) -> str:
    """An identity for a directory, which differs after a reboot and for a copy."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}:{directory.stat().st_dev}:{directory.stat().st_ino}"


def since_boot() -> float:
    """The seconds since the machine's boot. Unlike the monotonic clock, this counts a suspend."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def output_of(program: str, *arguments: str) -> str:
    """Run a program, and return what it prints. This blocks."""
    try:
        return subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise CarlosError(f"cannot run {program}: {error}") from None


def keep_buffers_on_the_heap() -> None:
    """Tune glibc's allocator for large bodies. Call this once: it affects the whole process.

    By default glibc hands each freed read buffer back to the kernel, and the next read pays for
    page faults all over again.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, 4 * _MIB)
        mallopt(_M_TRIM_THRESHOLD, 32 * _MIB)
        mallopt(_M_ARENA_MAX, 1)  # otherwise each thread's heap would keep that much of its own


def return_free_memory() -> None:
    """Give freed memory back to the kernel. A start or a report reads far more than it keeps."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
