"""Simulates the sleep rule: when one instance is awake, given its visits and ticks."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from math import inf
from typing import NamedTuple

from carlos.model.history import TICKS, Kind, Mark, Period
from carlos.model.schedules import Rhythm
from carlos.model.sleep import Facts, NextTimer, Reason, verdict

# The marks that ask for an instance. The other marks record what the sleep rule did in response.
DEMANDS = frozenset(Kind) - {Kind.WOKE_FOR_TICK, Kind.STARTED, Kind.HELD, Kind.SLEPT}


@dataclass(frozen=True)
class Job:
    """One schedule, as the simulation sees it."""

    name: str
    rhythm: Rhythm
    takes: float = 0  # seconds in its handler


class Delays(NamedTuple):
    """The seconds that an instance takes to start and to stop. Both are awake time."""

    start: float = 0
    stop: float = 0


INSTANT = Delays()


def awake_periods(
    jobs: Sequence[Job], window: float, start: float, end: float, delays: Delays = INSTANT
) -> Iterator[Period]:
    """The periods that schedules alone keep an instance awake, if it is asleep at `start`."""
    ticks = chain.from_iterable(_deliveries(job, start, end) for job in jobs)
    return play(sorted(ticks), window, end, *delays, work_includes_start=False)


def play(
    demands: Sequence[Mark],
    window: float,
    end: float,
    starts_in: float = 0,
    stops_in: float = 0,
    *,
    work_includes_start: bool = True,
) -> Iterator[Period]:
    """The awake periods that the sleep rule gives for these visits and ticks.

    Ticks from `end` on are not delivered, but the guard sees them coming. Recorded work includes
    its wait for the app to start, and a handler's own time does not.
    """
    ticks = chain([at for at, _, kind in demands if kind in TICKS], [inf])
    next_tick = woke = stopped = last_active = busy_until = ready = -inf
    is_awake, visits, cut, idle = False, Kind.VISITS, Kind.CUT, Reason.IDLE
    for at, seconds, kind in [*demands[: bisect_left(demands, (end,))], (end, 0, cut)]:
        # Until both the work and the window have ended, the verdict cannot be IDLE.
        if is_awake and last_active + window < at and busy_until < at:
            free = max(busy_until, last_active + window)
            while next_tick <= free:
                next_tick = next(ticks)
            if verdict(Facts(0, window, NextTimer("", next_tick - free)), window) is idle:
                is_awake, stopped = False, free + stops_in
                yield woke, stopped
        if kind == cut:
            if is_awake:
                is_awake, stopped = False, at + seconds
                yield woke, stopped
            busy_until = at
            continue
        if not is_awake:
            is_awake, woke = True, max(at, stopped)
            last_active = woke + starts_in
            ready = -inf if work_includes_start else last_active
        if (done := (at if at > ready else ready) + seconds) > busy_until:
            busy_until = done
        if kind == visits and done > last_active:
            last_active = done


def _deliveries(job: Job, start: float, end: float) -> Iterator[Mark]:
    """A schedule's ticks.

    As with a real timer, they never overlap, and of those that were missed only the latest fires.
    """
    began = done = start
    for due in job.rhythm.after(start):
        if due > began:
            began = max(due, done)
            done = began + job.takes
            yield began, job.takes, Kind.TICK
            if began >= end:
                return
