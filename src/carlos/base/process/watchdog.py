"""A process that kills all that a box has launched, once the box has died or its time is up.

It reads deadlines, one to a line, from its standard input.
"""

import asyncio
import logging
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from math import inf
from pathlib import Path

from carlos.base.machine import since_boot
from carlos.base.process.tree import LaunchRecords

_LOOK_EVERY = 0.2


class Watchdog:
    def __init__(self, launch_records: Path) -> None:
        self._launch_records = launch_records
        self._process = self._start()

    def allow_until(self, deadline: float) -> None:
        if self._process.poll() is not None:
            self.close()
            self._process = self._start()
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"%f\n" % deadline)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-Pm", __name__, str(self._launch_records)]
        return subprocess.Popen(command, 0, stdin=subprocess.PIPE, start_new_session=True)


def _watch(launch_records: LaunchRecords) -> None:
    deadline, box_lives = inf, True
    while box_lives:
        if select.select([0], [], [], _LOOK_EVERY)[0]:
            lines = os.read(0, 65536).split()
            deadline, box_lives = (float(lines[-1]), True) if lines else (0, False)
        if since_boot() >= deadline:
            with suppress(OSError):  # the directory may have gone with the disk
                asyncio.run(launch_records.stop_leftovers())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals every process
    logging.disable(logging.WARNING)
    _watch(LaunchRecords(Path(sys.argv[1]), timeout=0))
