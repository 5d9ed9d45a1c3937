"""What the meter learns from the journal's events: instances' memory, and their history."""

import asyncio
from typing import NoReturn

from carlos.base.clock import Clock
from carlos.base.tasks import Wakeup, repeat
from carlos.db.journal.journal import Event, EventKind
from carlos.db.meter.meter import Meter
from carlos.model.history import WAKES, Kind, Mark
from carlos.model.lifecycle import Ending
from carlos.runtime.interface import Runtime

_ON_TIME = 2  # such a tick is marked at its occurrence, as the guard holds at exact equality
_EVERY = 30
_AFTER_A_WAKE = 0.5  # so that the wake's visitors go first, and a burst of wakes shares one look


class Gauge:
    """Measures awake instances' memory: soon after a wake, then twice a minute."""

    def __init__(self, meter: Meter, runtime: Runtime, clock: Clock) -> None:
        self._meter = meter
        self._runtime = runtime
        self._clock = clock
        self._wakeup = Wakeup()
        self._fresh: set[str] = set()
        self._all_due = 0.0

    def hear(self, event: Event) -> None:
        if event.kind in (EventKind.READY, EventKind.SWAPPED):
            self._fresh.add(event.instance_id)
            self._wakeup.set()

    async def run(self) -> NoReturn:
        await repeat(self._measure, self._wakeup, "measuring memory")

    async def _measure(self) -> float | None:
        await asyncio.sleep(_AFTER_A_WAKE)
        counters = {counter.record.id: counter for counter in self._meter.open}
        wanted, self._fresh = self._fresh & counters.keys(), set()
        if self._clock.monotonic() >= self._all_due:
            wanted, self._all_due = set(counters), self._clock.monotonic() + _EVERY - _AFTER_A_WAKE
        for instance_id, size in (await self._runtime.memory(wanted)).items():
            counters[instance_id].memory = size
        return self._all_due - self._clock.monotonic() if self._meter.open else None


def record_history(meter: Meter, event: Event) -> None:
    if mark := mark_of(event):
        meter.note(event.instance_id, mark)


def mark_of(event: Event) -> Mark | None:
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
        case EventKind.HOLD:
            return at - seconds, seconds, Kind.HOLD
        case EventKind.HELD:
            return at, 0, Kind.HELD
        case EventKind.SLEPT if data["ending"] == Ending.IDLE:
            return at - seconds, seconds, Kind.SLEPT
        case EventKind.SLEPT if data["ending"] != Ending.BOX_LOST:  # the meter ends those itself
            return at, 0, Kind.CUT
    return None
