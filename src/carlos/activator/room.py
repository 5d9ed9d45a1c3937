"""Keeps the awake within `--max-awake` and the machine's memory, by putting some to sleep early."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from carlos.activator.instance import Instance
from carlos.core.durations import MINUTE
from carlos.core.lifecycle import Ending, State
from carlos.system.clock import Clock

log = logging.getLogger(__name__)

# If nothing can make way for so long, a wake goes ahead: to be over the limit beats failing.
VISITORS_PATIENCE = 5
OTHERS_PATIENCE = 10 * MINUTE
_LOOK_AGAIN = 0.1


@dataclass(frozen=True)
class Admission:
    concurrent_starts: int
    max_awake: int | None = None
    memory_is_short: Callable[[], bool] = field(default=lambda: False)


class Room:
    def __init__(
        self, admission: Admission, clock: Clock, stop: Callable[[Instance, Ending], None]
    ) -> None:
        self._admission = admission
        self._clock = clock
        self._stop = stop
        self._inside: set[Instance] = set()
        self._waiting: dict[Instance, tuple[float, asyncio.Event]] = {}
        self._next_look: asyncio.TimerHandle | None = None

    async def enter(self, instance: Instance) -> None:
        self._waiting[instance] = self._clock.monotonic(), (admitted := asyncio.Event())
        try:
            self.review()
            await admitted.wait()
        finally:
            self._waiting.pop(instance, None)

    def leave(self, instance: Instance) -> None:
        self._inside.discard(instance)
        if self._waiting:
            self.review()

    def review(self) -> None:
        most, now = self._admission.max_awake, self._clock.monotonic()
        for instance in sorted(self._waiting, key=lambda one: not one.is_awaited):
            since, admitted = self._waiting[instance]
            patience = VISITORS_PATIENCE if instance.is_awaited else OTHERS_PATIENCE
            if most is not None and len(self._inside) >= most:
                if now - since < patience:
                    continue
                log.warning(
                    "%s: waking beyond --max-awake, as none can sleep", instance.record.host
                )
            del self._waiting[instance]
            self._inside.add(instance)
            admitted.set()

        excess = 0 if most is None else len(self._inside) + len(self._waiting) - most
        is_short = bool(self._inside) and self._admission.memory_is_short()
        if excess > 0:
            self._make_way(excess, Ending.MAX_AWAKE)
        elif is_short:
            self._make_way(1, Ending.LOW_MEMORY)  # and then see whether that was enough
        if self._next_look:
            self._next_look.cancel()
        if excess > 0 or is_short:
            pause = _LOOK_AGAIN if self._waiting else 1
            self._next_look = asyncio.get_running_loop().call_later(pause, self.review)

    def _make_way(self, count: int, ending: Ending) -> None:
        count -= sum(instance.state is State.STOPPING for instance in self._inside)
        idle = (
            instance
            for instance in self._inside
            if instance.state is State.AWAKE
            and instance.record.hibernate
            and not instance.in_flight
        )
        for instance in sorted(idle, key=lambda one: (one.tick_is_near, one.last_active))[
            : max(0, count)
        ]:
            self._stop(instance, ending)
