"""The sleep rule played forward: when one instance is awake, given its timers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from carlos.core.schedules import Rhythm
from carlos.core.sleep import Facts, NextTimer, Reason, verdict


@dataclass(frozen=True)
class Job:
    name: str
    rhythm: Rhythm
    takes: float = 0  # seconds in its handler


class Period(NamedTuple):
    began: float
    ended: float


class _Timer:
    """Like a real one, it never overlaps itself, and fires only the latest of what it missed."""

    def __init__(self, job: Job, start: float) -> None:
        self.job = job
        self._occurrences = job.rhythm.after(start)
        self.due: float = next(self._occurrences, inf)
        self.busy_until = start

    def fire_if_due(self, now: float) -> bool:
        if max(self.due, self.busy_until) > now:
            return False
        self.busy_until = now + self.job.takes
        while self.due <= now:
            self.due = next(self._occurrences, inf)
        return True


def awake_periods(jobs: Sequence[Job], window: float, start: float, end: float) -> Iterator[Period]:
    """It is asleep at `start`, and starts and stops in no time."""
    timers = [_Timer(job, start) for job in jobs]
    now, woke = start, None
    while now < end and timers:
        fired = [timer.fire_if_due(now) for timer in timers]
        if woke is None and any(fired):
            woke = now
        moments = [timer.busy_until if timer.busy_until > now else timer.due for timer in timers]
        if woke is not None:
            earliest = min(timers, key=lambda timer: timer.due)
            in_flight = sum(timer.busy_until > now for timer in timers)
            # Rounded, or a sum of fractions could fall just short of the window for ever.
            idle_for = round(now - woke, 3)
            facts = Facts(in_flight, idle_for, NextTimer(earliest.job.name, earliest.due - now))
            reason = verdict(facts, window)
            if reason is Reason.IDLE:
                yield Period(woke, now)
                woke = None
            elif reason is Reason.WINDOW:
                moments.append(woke + window)
        now = min(moments)
    if woke is not None:
        yield Period(woke, end)
