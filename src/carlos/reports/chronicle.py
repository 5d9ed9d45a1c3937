"""Turns the journal's events into the marks of an instance's history."""

from carlos.core.history import WAKES, Kind, Mark
from carlos.core.lifecycle import Ending
from carlos.journal import Event, EventKind
from carlos.meter import Meter

_ON_TIME = 2  # such a tick is marked at its occurrence, as the guard holds at exact equality


def chronicle(meter: Meter, event: Event) -> None:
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
