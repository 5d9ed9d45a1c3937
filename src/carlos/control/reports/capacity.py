"""Replays every instance's history under several windows. This runs in a job."""

import gc
from array import array
from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from math import ceil, inf
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from carlos.db.meter.tables import read_histories
from carlos.model.awake_time import DEMANDS, INSTANT, play
from carlos.model.history import Kind, Mark, Period, recorded_periods, since_a_wake

CHART_POINTS = 120
_ROUNDING = 0.01  # of a stored length
_KIB_BITS = 40  # a load holds the count of instances above its KiB of memory, so one sum does both


class Subject(NamedTuple):
    id: str
    start: float
    is_awake: bool
    always_on: bool
    next_tick: float | None
    memory: int


class Window(NamedTuple):
    seconds: float
    suspends: bool = False  # as if every app did, so that starts and stops take no time


class Use(NamedTuple):
    seconds: float
    wakes: int


class Replayed(NamedTuple):
    recorded: Use
    uses: list[Use]  # one for each window
    answers_202: bool
    woke_for_next_due: bool


@dataclass(frozen=True)
class Crowding:
    peak_awake: int
    peak_memory_bytes: int
    chart: list[int]  # the most that were awake at once in each of some equal steps


def replay(
    meter: Path, subjects: Sequence[Subject], windows: Sequence[Window], start: float, end: float
) -> tuple[list[Replayed], list[Crowding]]:
    gc.disable()  # millions of tuples, and no cycle among them
    try:
        crowds = [_Crowd(start, end) for _ in windows]
        histories = read_histories(meter, [subject.id for subject in subjects])
        replayed = [
            _replay(subject, marks, windows, crowds, end)
            for subject, marks in zip(subjects, histories, strict=True)
        ]
        return replayed, [crowd.crowding() for crowd in crowds]
    finally:
        gc.enable()


class _Crowd:
    """Counts how many instances are awake, and their memory, at the start of each second."""

    def __init__(self, start: float, end: float) -> None:
        self._start = start
        self._seconds = max(1, ceil(end - start))
        self._changes = array("q", [0]) * (self._seconds + 2)

    def add(self, periods: Iterable[Period], memory: int) -> None:
        changes, start, load = self._changes, self._start, 1 << _KIB_BITS | memory >> 10
        for began, ended in periods:
            changes[ceil(began - start)] += load
            changes[ceil(ended - start)] -= load

    def crowding(self) -> Crowding:
        loads, step = accumulate(self._changes), ceil(self._seconds / CHART_POINTS)
        chart, kib = [], 0
        for _ in range(0, self._seconds, step):
            distinct = set(islice(loads, step))
            chart.append(max(distinct) >> _KIB_BITS)
            kib = max(kib, *(load % (1 << _KIB_BITS) for load in distinct))
        return Crowding(max(chart), kib << 10, chart)


def _replay(
    subject: Subject, marks: list[Mark], windows: Sequence[Window], crowds: list[_Crowd], end: float
) -> Replayed:
    start = subject.start
    marks = since_a_wake(marks, start, is_awake=subject.is_awake)
    demands = [mark for mark in marks if mark[2] in DEMANDS]
    if subject.next_tick:
        demands.append((max(end, subject.next_tick), 0, Kind.TICK))
    delays = _mean_seconds(marks, Kind.STARTED), _mean_seconds(marks, Kind.SLEPT)
    uses = []
    for (window, suspends), crowd in zip(windows, crowds, strict=True):
        asked, waits = (_without_starts(demands, marks), INSTANT) if suspends else (demands, delays)
        played = play(asked, inf if subject.always_on else window, end, *waits)
        periods, use = _within(played, start, end)
        crowd.add(periods, subject.memory)
        uses.append(use)
    kinds = {kind for at, _, kind in demands if at >= start}
    _, recorded = _within(recorded_periods(marks, end), start, end)
    return Replayed(recorded, uses, Kind.ACCEPTED_TICK in kinds, Kind.WOKE_FOR_NEXT_DUE in kinds)


def _without_starts(demands: list[Mark], marks: list[Mark]) -> list[Mark]:
    """The work as if what waited for the app to start had been served at the wake."""
    starts = [(at + seconds, at) for at, seconds, kind in marks if kind == Kind.STARTED]
    moved = []
    for at, seconds, kind in demands:
        index = bisect(starts, (at - _ROUNDING,))
        ready, woke = starts[index] if index < len(starts) else (inf, inf)
        if ready <= at + seconds + _ROUNDING:
            at, seconds = min(at, woke), max(0, at + seconds - ready)
        moved.append((at, seconds, kind))
    return sorted(moved)


def _mean_seconds(marks: list[Mark], wanted: Kind) -> float:
    return fmean([seconds for _, seconds, kind in marks if kind == wanted] or [0])


def _within(all_periods: Iterable[Period], start: float, end: float) -> tuple[list[Period], Use]:
    periods = [period for period in all_periods if period[1] > start and period[0] < end]
    if not periods:
        return [], Use(0, 0)
    wakes = len(periods) - (periods[0][0] < start)
    periods[0] = max(start, periods[0][0]), periods[0][1]
    periods[-1] = periods[-1][0], min(end, periods[-1][1])
    return periods, Use(sum(ended - began for began, ended in periods), wakes)
