"""Freezes a launch's processes for a long time, and thaws them so that no watchdog fires."""

import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

from carlos.base.process.tree import ProcessTree, Stat, send_signal

# A gunicorn worker shows that it is alive by setting this file's time to the monotonic clock's.
_HEARTBEAT = re.compile(r".*/wgunicorn-\w+ \(deleted\)")


class Frozen:
    def __init__(self, tree: ProcessTree) -> None:
        """Stop parents first, so that none sees its child stop. This blocks."""
        self._processes: list[Stat] = []
        stopped: set[tuple[int, int]] = set()
        # One may start another between the search and its signal.
        while running := [one for one in tree.processes() if one.identity not in stopped]:
            for process in sorted(running, key=lambda one: (one.started, one.pid)):
                stopped.add(process.identity)
                if send_signal(process, signal.SIGSTOP):
                    self._processes.append(process)
        self._heartbeats = list(_heartbeats(self._processes).values())

    def thaw(self) -> bool:
        """Returns whether every process is still there."""
        now = time.monotonic()
        for heartbeat in self._heartbeats:  # or the master would kill workers as hung
            with suppress(OSError):
                os.utime(heartbeat, (now, now))
        alive = [send_signal(process, signal.SIGCONT) for process in reversed(self._processes)]
        return all(alive)


def _heartbeats(processes: list[Stat]) -> dict[str, Path]:
    found = {}
    for process in processes:
        with suppress(OSError):
            for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                if _HEARTBEAT.fullmatch(target := str(descriptor.readlink())):
                    found[target] = descriptor
    return found
