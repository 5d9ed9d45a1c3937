"""Swap in compressed memory. It changes the whole machine, so no test of `make test` uses it."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

CONTROL = Path("/sys/class/zram-control")


@contextmanager
def zram():
    """Adds a device and swaps to it, and yields its directory in /sys. It needs root."""
    number = (CONTROL / "hot_add").read_text().strip()
    device, node = Path(f"/sys/block/zram{number}"), f"/dev/zram{number}"
    try:
        (device / "disksize").write_text("8G")
        subprocess.run(["mkswap", "-q", node], check=True)
        subprocess.run(["swapon", "--priority", "32767", node], check=True)
        try:
            yield device
        finally:
            subprocess.run(["swapoff", node], check=True)
    finally:
        (CONTROL / "hot_remove").write_text(number)
