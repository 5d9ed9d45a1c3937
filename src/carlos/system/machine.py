"""What the machine has left."""

import os
import re
from pathlib import Path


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
