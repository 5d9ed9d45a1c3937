"""Keeps the awake within `--max-awake` and the machine's memory, by putting some to sleep early."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from carlos.activator.instance import Instance
from carlos.core.durations import MINUTE
from carlos.core.lifecycle import Ending, State
from carlos.core.usage import NEXT_DUE
from carlos.system.clock import Clock

log = logging.getLogger(__name__)

# After so long a wake goes ahead: to be over the limit beats failing. A visitor's time counts
# from its arrival, and any other's from when the queue last moved.
VISITORS_PATIENCE = 5
OTHERS_PATIENCE = 10 * MINUTE
_LOOK_AGAIN = 0.1

_Queue = OrderedDict[Instance, tuple[float, asyncio.Event]]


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
        self._awaited: _Queue = OrderedDict()
        self._others: _Queue = OrderedDict()
        self._moved_at = -inf
        self._next_look: asyncio.TimerHandle | None = None

    async def enter(self, instance: Instance) -> None:
        queue = self._awaited if instance.is_awaited else self._others
        queue[instance] = self._clock.monotonic(), (admitted := asyncio.Event())
        try:
            self.review()
            await admitted.wait()
        finally:
            self._awaited.pop(instance, None)
            self._others.pop(instance, None)

    def hurry(self, instance: Instance) -> None:
        if waiting := self._others.pop(instance, None):
            self._awaited[instance] = self._clock.monotonic(), waiting[1]

    def keeps_waiting(self, instance: Instance) -> bool:
        return instance in self._awaited or instance in self._others

    def leave(self, instance: Instance) -> None:
        self._inside.discard(instance)
        if self._awaited or self._others:
            self.review()

    def review(self) -> None:
        most = self._admission.max_awake or inf
        while self._admit_next(is_full=len(self._inside) >= most):
            pass
        waiting = len(self._awaited) + len(self._others)
        excess = int(max(0, len(self._inside) + waiting - most))
        is_short = bool(self._inside) and self._admission.memory_is_short()
        if excess:
            self._make_way(excess, Ending.MAX_AWAKE)
        elif is_short:
            self._make_way(1, Ending.LOW_MEMORY)  # and then see whether that was enough
        if self._next_look:
            self._next_look.cancel()
        if excess or is_short:
            pause = _LOOK_AGAIN if waiting else 1
            self._next_look = asyncio.get_running_loop().call_later(pause, self.review)

    def _admit_next(self, *, is_full: bool) -> bool:
        if not (queue := self._awaited or self._others):
            return False
        now, (instance, (since, admitted)) = self._clock.monotonic(), next(iter(queue.items()))
        if is_full:
            due = max(since, self._moved_at) + OTHERS_PATIENCE
            if now < (since + VISITORS_PATIENCE if queue is self._awaited else due):
                return False
            log.warning("%s: waking beyond --max-awake, as none can sleep", instance.record.host)
        del queue[instance]
        self._inside.add(instance)
        self._moved_at = now if queue is self._others else self._moved_at
        admitted.set()
        return True

    def _make_way(self, count: int, ending: Ending) -> None:
        count -= sum(instance.state is State.STOPPING for instance in self._inside)
        idle = filter(_may_sleep_early, self._inside)
        in_turn = sorted(idle, key=lambda one: (one.tick_is_near, one.last_active))
        for instance in in_turn[: max(0, count)]:
            self._stop(instance, ending)


def _may_sleep_early(instance: Instance) -> bool:
    """The work of a next-due wake shows as no request, and would not be asked for again."""
    is_working = instance.in_flight or instance.idle_cause == NEXT_DUE
    return instance.state is State.AWAKE and instance.record.hibernate and not is_working
