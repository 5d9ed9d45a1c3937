"""Turns the journal's events into an instance's history, and a history into a timeline."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from carlos.db.journal.events import Event, EventKind
from carlos.db.meter.history import read_histories
from carlos.db.meter.meter import Meter
from carlos.model import usage
from carlos.model.history import TICKS, WAKES, Kind, Mark, Stretch, since_a_wake, stretches
from carlos.model.lifecycle import Ending

_ON_TIME = 2  # such a tick is marked at its occurrence, as the guard holds at exact equality
_FINEST = 1 / 4000  # of the period; closer stretches are joined, and closer ticks share a mark
_WORK: dict[int, str] = {
    Kind.COMMAND: usage.COMMAND,
    **dict.fromkeys(TICKS, usage.TICK),
    Kind.VISITS: usage.VISITOR,
}


def record_history(meter: Meter, event: Event) -> None:
    if mark := _mark_of(event):
        meter.note(event.instance_id, mark)


def _mark_of(event: Event) -> Mark | None:
    at, data = event.at, event.data
    seconds = data.get("seconds", 0)
    match event.kind:
        case EventKind.WOKE:
            return at, 0, WAKES[data["cause"]]
        case EventKind.READY:
            return at - seconds, seconds, Kind.STARTED
        case EventKind.VISITS:
            return at, seconds, Kind.VISITS
        case EventKind.TICK:
            is_on_time = (
                data["timer_kind"] == "schedule" and 0 <= at - data["occurrence"] < _ON_TIME
            )
            began = data["occurrence"] if is_on_time else at
            answered = Kind.ACCEPTED_TICK if data["code"] == 202 else Kind.TICK
            return (
                began,
                at + seconds - began,
                answered if data["status"] == "ok" else Kind.FAILED_TICK,
            )
        case EventKind.RAN:
            return at - seconds, seconds, Kind.COMMAND
        case EventKind.HELD:
            return at, 0, Kind.HELD
        case EventKind.SLEPT if data["ending"] == Ending.IDLE:
            return at - seconds, seconds, Kind.SLEPT
        case EventKind.SLEPT if data["ending"] != Ending.BOX_LOST:  # the meter ends those itself
            return at, 0, Kind.CUT
    return None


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
