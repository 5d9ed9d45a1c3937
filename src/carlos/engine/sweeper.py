"""The sweeper: puts idle instances to sleep, and wakes those whose next-due time has come."""

import asyncio
from collections.abc import Iterator
from typing import NoReturn

from carlos.base.tasks import repeat
from carlos.db.journal.journal import EventKind
from carlos.db.timers.registry import Outlook, Registry
from carlos.engine.instance import Instance
from carlos.engine.instances import Instances
from carlos.model.instance.messages import Sleep, Wake
from carlos.model.lifecycle import Ending
from carlos.model.sleep import Facts, NextTimer, Reason, verdict
from carlos.model.timeouts import Timeouts
from carlos.model.times import format_time
from carlos.model.usage import guard_for

_VISITS_WRITTEN_AFTER = 15


class Sweeper:
    def __init__(
        self, instances: Instances, registry: Registry, timeouts: Timeouts, window: float
    ) -> None:
        self._instances = instances
        self._registry = registry
        self._clock = instances.services.clock
        self.window = window
        # A window that starts after one sweep then cannot end before the next.
        self._longest_pause = min(timeouts.look_again, window)
        self._shortest_pause = min(1, window / 10) / 4

    async def run(self) -> NoReturn:
        async def step() -> float:
            pause = await self.sweep()
            await asyncio.sleep(self._shortest_pause)  # a burst of ticks shares one sweep
            return pause - self._shortest_pause

        await repeat(step, self._instances.sweep_wakeup, "the sweep")

    async def sweep(self) -> float:
        """Act on every verdict. Returns the seconds until time alone could change one."""
        awake = list(self._instances.awake.values())
        outlook = await self._registry.outlook(
            [instance.record.id for instance in awake], self._clock.utc() + self._longest_pause
        )
        # Nothing may await from here until every verdict has been acted on.
        honoured: dict[str, float] = {}
        pauses = [
            self._longest_pause,
            *(self._judge(one, outlook) for one in awake if one.serving),
            *self._wake_due_sleepers(outlook, honoured),
        ]
        self._instances.admission.review()
        if honoured:
            await self._registry.honour_next_due(honoured)
        return min(pauses)

    async def facts(self, instance: Instance) -> Facts:
        """The facts about an instance that a sweep would see now."""
        return self._facts(instance, await self._registry.outlook([instance.record.id], until=0))

    def _facts(self, instance: Instance, outlook: Outlook) -> Facts:
        timer = None
        if earliest := outlook.earliest_timers.get(instance.record.id):
            name, due_at = earliest
            timer = NextTimer(name, due_at - self._clock.utc())
        activity = instance.activity
        idle_for = self._clock.monotonic() - activity.last_active
        return Facts(activity.in_flight, idle_for, timer, activity.hibernates, activity.holds)

    def _judge(self, instance: Instance, outlook: Outlook) -> float:
        """Act on one instance's verdict. Returns the seconds until it could change."""
        facts, activity = self._facts(instance, outlook), instance.activity
        reason = verdict(facts, self.window)
        if reason is Reason.IDLE:
            instance.post(Sleep(Ending.IDLE))
            return self._longest_pause

        activity.tick_is_near = bool(facts.timer and facts.timer.due_in <= self.window)
        activity.visits.flush_if_older(self._clock.monotonic(), _VISITS_WRITTEN_AFTER)
        held_for = facts.timer.name if facts.timer and reason is Reason.GUARD else None
        if held_for and held_for != activity.held_for:
            instance.log(EventKind.HELD, timer=held_for)
        if held_for:
            activity.idle_cause = guard_for(held_for)
            activity.tell_meter(self._clock.monotonic())
        activity.held_for = held_for
        return self.window - facts.idle_for if reason is Reason.WINDOW else self._longest_pause

    def _wake_due_sleepers(self, outlook: Outlook, honoured: dict[str, float]) -> Iterator[float]:
        for instance_id, due_at in outlook.due_sleepers.items():
            instance = self._instances.living.get(instance_id)
            if instance is None or instance.is_closed or not instance.state.may_wake:
                continue
            if (wait := due_at - self._clock.utc()) > 0:
                yield wait
            else:
                honoured[instance_id] = due_at
                instance.post(Wake(format_time(due_at)))
