"""The sweep: read the registry once, then put the idle to sleep and wake those that asked."""

import asyncio
from collections.abc import Iterator
from typing import NoReturn

from carlos.activator.activator import Activator
from carlos.activator.instance import Instance
from carlos.activator.lifecycle import Lifecycle
from carlos.core.lifecycle import Cause, Ending, State
from carlos.core.sleep import Facts, NextTimer, Reason, verdict
from carlos.core.timeouts import Timeouts
from carlos.core.times import format_time
from carlos.core.usage import guard_for
from carlos.journal import EventKind, Journal
from carlos.registry import Outlook, Registry
from carlos.system.clock import Clock
from carlos.system.tasks import repeat

_VISITS_WRITTEN_AFTER = 15


class Sweeper:
    def __init__(
        self,
        activator: Activator,
        lifecycle: Lifecycle,
        registry: Registry,
        journal: Journal,
        clock: Clock,
        timeouts: Timeouts,
        window: float,
    ) -> None:
        self._activator = activator
        self._lifecycle = lifecycle
        self._registry = registry
        self._journal = journal
        self._clock = clock
        self.window = window
        # Whatever a visitor stamps after one sweep cannot run out before the next.
        self._longest_pause = min(timeouts.look_again, window)
        self._shortest_pause = min(1, window / 10) / 4

    async def run(self) -> NoReturn:
        async def step() -> float:
            pause = await self.sweep()
            await asyncio.sleep(self._shortest_pause)  # a burst of ticks shares one sweep
            return pause - self._shortest_pause

        await repeat(step, self._lifecycle.sweep_bell, "the sweep")

    async def sweep(self) -> float:
        """Returns the seconds until time alone could change a verdict."""
        awake = list(self._lifecycle.awake.values())
        outlook = await self._registry.outlook(
            [instance.record.id for instance in awake], self._clock.utc() + self._longest_pause
        )
        # Nothing may await from here until every verdict has been acted on.
        honoured: dict[str, float] = {}
        pauses = [
            self._longest_pause,
            *(self._judge(one, outlook) for one in awake if one.state is State.AWAKE),
            *self._wake_due_sleepers(outlook, honoured),
            *self._wake_always_on(),
        ]
        self._lifecycle.room.review()
        if honoured:
            await self._registry.honour_next_due(honoured)
        return min(pauses)

    async def facts(self, instance: Instance) -> Facts:
        """What a sweep would see now."""
        return self._facts(instance, await self._registry.outlook([instance.record.id], until=0))

    def _facts(self, instance: Instance, outlook: Outlook) -> Facts:
        timer = None
        if earliest := outlook.earliest_timers.get(instance.record.id):
            name, due_at = earliest
            timer = NextTimer(name, due_at - self._clock.utc())
        return instance.facts(self._clock.monotonic(), timer)

    def _judge(self, instance: Instance, outlook: Outlook) -> float:
        facts = self._facts(instance, outlook)
        reason = verdict(facts, self.window)
        if reason is Reason.IDLE:
            self._lifecycle.stop(instance, Ending.IDLE)
            return self._longest_pause

        self._lifecycle.swap(instance)
        instance.tick_is_near = bool(facts.timer and facts.timer.due_in <= self.window)
        now = self._clock.monotonic()
        instance.visits.flush_if_older(now, _VISITS_WRITTEN_AFTER)
        self._note_guard(instance, facts.timer.name if facts.timer else None, reason)
        window_left = self.window - facts.idle_for if reason is Reason.WINDOW else 0
        return min(wait or self._longest_pause for wait in (window_left, instance.retry_in(now)))

    def _note_guard(self, instance: Instance, timer: str | None, reason: Reason) -> None:
        held_for = timer if reason is Reason.GUARD else None
        if held_for and held_for != instance.held_for:
            self._journal.record(instance.record, EventKind.HELD, timer=held_for)
        if held_for:
            instance.idle_cause = guard_for(held_for)
            instance.reckon(self._clock.monotonic())
        instance.held_for = held_for

    def _wake_due_sleepers(self, outlook: Outlook, honoured: dict[str, float]) -> Iterator[float]:
        for instance_id, due_at in outlook.due_sleepers.items():
            instance = self._activator.instances.get(instance_id)
            if instance is None or instance.closed or not instance.is_down:
                continue
            if (wait := due_at - self._clock.utc()) > 0:
                yield wait
            else:
                honoured[instance_id] = due_at
                self._lifecycle.wake(instance, Cause.NEXT_DUE, format_time(due_at))

    def _wake_always_on(self) -> Iterator[float]:
        for instance in self._activator.always_on:
            if instance.closed or not instance.is_down:
                continue
            if wait := instance.retry_in(self._clock.monotonic()):
                yield wait
            else:
                self._lifecycle.wake(instance, Cause.ALWAYS_ON, "--no-hibernate")
