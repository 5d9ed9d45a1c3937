"""Measures awake instances' memory for the meter: soon after a wake, then twice a minute."""

import asyncio
from typing import NoReturn

from carlos.base.clock import Clock
from carlos.base.tasks import Wakeup, repeat
from carlos.db.journal.events import Event, EventKind
from carlos.db.meter.meter import Meter
from carlos.runtime.interface import Runtime

_EVERY = 30
_AFTER_A_WAKE = 0.5  # so that the wake's visitors go first, and a burst of wakes shares one look


class Gauge:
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
