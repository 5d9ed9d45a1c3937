"""What the machine has left."""

import re
from pathlib import Path


def memory_is_below(size: int) -> bool:
    try:
        found = re.search(rb"MemAvailable: +(\d+)", Path("/proc/meminfo").read_bytes())
    except OSError:  # out of descriptors, which an early sleep relieves too
        return True
    return found is not None and int(found[1]) * 1024 < size
