"""When a schedule occurs."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from carlos.model.cron import Cron
from carlos.model.times import format_duration

MAX_SCHEDULES = 20


@dataclass(frozen=True)
class Every:
    """A fixed grid: each instant that is a whole number of intervals from `offset`."""

    interval: int
    offset: int = 0

    def __str__(self) -> str:
        return f"every {format_duration(self.interval)}"

    def after(self, instant: float) -> Iterator[int]:
        return count(self.next_after(instant), self.interval)

    def next_after(self, instant: float) -> int:
        return self._latest(instant) + self.interval

    def catch_up(self, first: int, now: float) -> tuple[int, int]:
        """The latest occurrence from `first` to `now`, and how many came before it."""
        latest = self._latest(now)
        return latest, (latest - first) // self.interval

    def has_gap_over(self, seconds: float, now: float) -> bool:
        return self.interval > seconds

    def _latest(self, instant: float) -> int:
        return int(instant) - (int(instant) - self.offset) % self.interval


Rhythm = Every | Cron


def grid_offset(host: str) -> int:
    """One offset per host, so that instances spread out and a host's own schedules coincide.

    Stored rhythms depend on this value: it may never change.
    """
    return int.from_bytes(hashlib.sha256(host.encode()).digest()[:6])


def holds_awake(rhythm: Rhythm, window: float, now: float) -> bool:
    """Whether this schedule alone keeps an instance awake.

    As for the guard, a gap of exactly one window is enough.
    """
    return not rhythm.has_gap_over(window, now)
