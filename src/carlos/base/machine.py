"""What the machine is, and has left.

Asks a program on this machine about itself. The call blocks.
"""

import os
import re
import subprocess
import time
from pathlib import Path

from carlos.model.errors import CarlosError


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
    """It differs after a reboot, and for a copy of the directory."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}:{directory.stat().st_dev}:{directory.stat().st_ino}"


def since_boot() -> float:
    """Unlike the monotonic clock, this counts a suspend."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


_TIMEOUT = 10


def output_of(program: str, *arguments: str) -> str:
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
