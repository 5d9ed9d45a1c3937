"""Decides when a start may go ahead.

A wake needs room within `--max-awake` and the machine's memory, which is made by putting idle
instances to sleep early. Every start also needs one of a few slots. Visitors go first for both.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING

from carlos.base.clock import Clock
from carlos.model.instance.messages import Sleep
from carlos.model.lifecycle import Ending, State
from carlos.model.times import MINUTE
from carlos.model.usage import NEXT_DUE

if TYPE_CHECKING:
    from carlos.engine.instance import Instance

log = logging.getLogger(__name__)

# After these waits a wake goes ahead, because going over the limit is better than failing.
# A visitor's wait counts from its arrival, and any other from when the queue last moved.
VISITORS_WAIT = 5
OTHERS_WAIT = 10 * MINUTE
_LOOK_AGAIN = 0.1


@dataclass(frozen=True)
class AdmissionLimits:
    concurrent_starts: int
    max_awake: int | None = None
    memory_is_short: Callable[[], bool] = field(default=lambda: False)


class _Queue:
    """Instances in order of arrival, with those that a person waits for ahead of the rest."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.awaited: OrderedDict[Instance, tuple[float, asyncio.Event]] = OrderedDict()
        self.others: OrderedDict[Instance, tuple[float, asyncio.Event]] = OrderedDict()

    def __len__(self) -> int:
        return len(self.awaited) + len(self.others)

    def __contains__(self, instance: "Instance") -> bool:
        return instance in self.awaited or instance in self.others

    async def wait(self, instance: "Instance", review: Callable[[], None]) -> None:
        is_awaited = instance.is_awaited and not instance.serving
        line = self.awaited if is_awaited else self.others
        line[instance] = self._clock.monotonic(), (admitted := asyncio.Event())
        try:
            review()
            await admitted.wait()
        finally:
            self.awaited.pop(instance, None)
            self.others.pop(instance, None)

    def hurry(self, instance: "Instance") -> None:
        if waiting := self.others.pop(instance, None):
            self.awaited[instance] = self._clock.monotonic(), waiting[1]

    def admit_first(self) -> "Instance":
        instance, (_, admitted) = (self.awaited or self.others).popitem(last=False)
        admitted.set()
        return instance


class Admission:
    def __init__(self, limits: AdmissionLimits, clock: Clock, longest_slot: float) -> None:
        self._limits = limits
        self._clock = clock
        self._longest_slot = longest_slot
        self._inside: set[Instance] = set()
        self.suspended: dict[Instance, None] = {}  # the longest asleep first
        self._ending: set[Instance] = set()  # their suspended processes are being ended
        self._slots: dict[Instance, asyncio.TimerHandle] = {}
        self.waiting_for_room = _Queue(clock)
        self._waiting_for_slot = _Queue(clock)
        self._moved_at = -inf
        self._next_look: asyncio.TimerHandle | None = None

    async def admit(self, instance: "Instance", *, needs_room: bool, needs_slot: bool) -> None:
        self.free_slot(instance)
        if needs_room and instance not in self._inside:
            await self.waiting_for_room.wait(instance, self.review)
        if needs_slot:
            await self._waiting_for_slot.wait(instance, self._fill_slots)

    def hurry(self, instance: "Instance") -> None:
        """Move an instance ahead in both queues, because a visitor now waits for it."""
        self.waiting_for_room.hurry(instance)
        self._waiting_for_slot.hurry(instance)

    def note_sleep(self, instance: "Instance") -> None:
        state = instance.state
        if state.process is State.SUSPENDED:
            self.suspended.setdefault(instance)
        else:
            self.suspended.pop(instance, None)
        if state.process is State.STOPPING and state.is_asleep:
            self._ending.add(instance)
        else:
            self._ending.discard(instance)

    def free_slot(self, instance: "Instance") -> None:
        if expiry := self._slots.pop(instance, None):
            expiry.cancel()
            self._fill_slots()

    def leave(self, instance: "Instance") -> None:
        self._inside.discard(instance)
        if self.waiting_for_room:
            self.review()

    def review(self) -> None:
        """Admit the wakes for which there is room, and put idle instances to sleep for the rest."""
        most = self._limits.max_awake or inf
        while self._let_one_in(is_full=len(self._inside) >= most):
            pass
        waiting = len(self.waiting_for_room)
        excess = int(max(0, len(self._inside) + waiting - most))
        is_short = bool(self._inside or self.suspended) and self._limits.memory_is_short()
        if excess:
            self._make_room(excess, Ending.MAX_AWAKE)
        elif is_short and self._ending:
            pass  # that may be enough
        elif is_short and self.suspended:
            next(iter(self.suspended)).post(Sleep(Ending.LOW_MEMORY))
        elif is_short:
            self._make_room(1, Ending.LOW_MEMORY)  # and then see whether that was enough
        if self._next_look:
            self._next_look.cancel()
        if excess or is_short:
            pause = _LOOK_AGAIN if waiting or self.suspended else 1
            self._next_look = asyncio.get_running_loop().call_later(pause, self.review)

    def _fill_slots(self) -> None:
        """Give out the free start slots.

        A start that outlasts its slot carries on, but no longer keeps others waiting.
        """
        later = asyncio.get_running_loop().call_later
        while self._waiting_for_slot and len(self._slots) < self._limits.concurrent_starts:
            instance = self._waiting_for_slot.admit_first()
            self._slots[instance] = later(self._longest_slot, self.free_slot, instance)

    def _let_one_in(self, *, is_full: bool) -> bool:
        queue, now = self.waiting_for_room, self._clock.monotonic()
        if not queue:
            return False
        is_awaited = bool(queue.awaited)
        since, _ = next(iter((queue.awaited or queue.others).values()))
        due = since + VISITORS_WAIT if is_awaited else max(since, self._moved_at) + OTHERS_WAIT
        if is_full and now < due:
            return False
        self._inside.add(instance := queue.admit_first())
        if is_full:
            log.warning("%s: waking beyond --max-awake, as none can sleep", instance.record.host)
        self._moved_at = self._moved_at if is_awaited else now
        return True

    def _make_room(self, count: int, ending: Ending) -> None:
        count -= sum(instance.state.process is State.STOPPING for instance in self._inside)
        idle = filter(_may_sleep_early, self._inside)
        in_order = sorted(
            idle, key=lambda one: (one.activity.tick_is_near, one.activity.last_active)
        )
        for instance in in_order[: max(0, count)]:
            instance.post(Sleep(ending))


def _may_sleep_early(instance: "Instance") -> bool:
    """Whether an instance may be put to sleep to make room.

    One that woke for its next-due time may not: its work shows as no request, and would not be
    asked for again.
    """
    activity = instance.activity
    is_working = activity.in_flight or activity.idle_cause == NEXT_DUE
    return bool(instance.serving) and activity.hibernates and not is_working
