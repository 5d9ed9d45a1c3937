"""Reduces an instance's history to the timeline that the console draws."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from carlos.db.meter.tables import read_histories
from carlos.model import usage
from carlos.model.history import TICKS, Kind, Stretch, since_a_wake, stretches

_FINEST = 1 / 4000  # of the period; closer stretches are joined, and closer ticks share a mark
_WORK: dict[int, str] = {
    Kind.HOLD: usage.HOLD,
    Kind.COMMAND: usage.COMMAND,
    **dict.fromkeys(TICKS, usage.TICK),
    Kind.VISITS: usage.VISITOR,
}


@dataclass(frozen=True)
class Timeline:
    """What the console draws of a period. Positions in it run from 0 to 1."""

    start: float
    end: float
    awake: dict[str, list[tuple[float, float]]]  # by cause; the later covers the earlier
    ticks: list[float]
    failed_ticks: list[float]


def timeline(
    meter: Path, instance_id: str, start: float, end: float, *, is_awake: bool, always_on: bool
) -> Timeline:
    """Reduce an instance's history to what a picture can show. This runs in a job."""
    (marks,) = read_histories(meter, [instance_id])
    marks = since_a_wake(marks, start, is_awake=is_awake)

    def place(instant: float) -> float:
        return min(1, max(0, (instant - start) / (end - start)))

    work = [
        Stretch(at, at + seconds, cause)
        for cause in dict.fromkeys(_WORK.values())
        for at, seconds, kind in marks
        if _WORK.get(kind) == cause
    ]
    awake: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for began, ended, cause in (*stretches(marks, end, always_on=always_on), *work):
        if ended > start:
            spans, left, right = awake[cause], place(began), place(ended)
            if spans and 0 <= left - spans[-1][1] < _FINEST:
                left = spans.pop()[0]
            spans.append((left, right))

    ticks: dict[bool, set[float]] = {False: set(), True: set()}
    for at, _, kind in marks:
        if kind in TICKS and at >= start:
            ticks[kind == Kind.FAILED_TICK].add(round(place(at) / _FINEST) * _FINEST)
    return Timeline(start, end, dict(awake), sorted(ticks[False]), sorted(ticks[True]))
