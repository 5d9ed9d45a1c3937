"""Carries out the transitions: wake, swap and stop.

Each public method changes the state at once, without awaiting, and leaves the slow part to the
instance's one `transition` task. A new transition cancels the one before it. That is safe
because every process is in `instance.workers` from its spawn, and a stop retires them all.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from carlos.activator.crew import Crew
from carlos.activator.instance import Instance, Period
from carlos.activator.next_due import ask_next_due
from carlos.activator.room import Admission, Room
from carlos.activator.slots import StartSlots
from carlos.activator.worker import Worker
from carlos.core import usage
from carlos.core.durations import MINUTE
from carlos.core.lifecycle import EARLY, Cause, Ending, State, Step
from carlos.journal import EventKind
from carlos.meter import Meter
from carlos.system.tasks import Bell, Tasks, finishing
from carlos.timers import Timers

_STEADY_AFTER = MINUTE
_UNCLEAN = (Ending.CRASH, Ending.FAILED_START)
_ASKED_WHEN_DUE = (Ending.IDLE, Ending.SHUTDOWN, Ending.COMMAND, Ending.MOVED, *EARLY)


class Lifecycle:
    def __init__(self, crew: Crew, timers: Timers, meter: Meter, admission: Admission) -> None:
        self.crew = crew
        self._timers = timers
        self._meter = meter
        self._journal = crew.journal
        self._clock = crew.clock
        self._tasks = Tasks()
        self.slots = StartSlots(admission.concurrent_starts, crew.timeouts.start_slot)
        self.room = Room(admission, crew.clock, self.stop)
        self.awake: dict[str, Instance] = {}
        self.sweep_bell = Bell()

    def wake(self, instance: Instance, cause: Cause, detail: str) -> None:
        instance.take(Step.WAKE)
        instance.woken_by = cause
        self._begin(instance, partial(self._start, instance, cause, detail))

    def aim(self, instance: Instance) -> None:
        """Take note of what the instance should run now, and give up a start of anything else."""
        instance.aim()
        instance.reckon(self._clock.monotonic())
        if instance.state is State.FAILED and not instance.current_failure:
            instance.take(Step.FORGIVE)
        if instance.booting and not instance.booting.runs_like(instance.blueprint):
            again = self._swap if instance.state is State.AWAKE else self._restart
            self._begin(instance, partial(again, instance))
        instance.announce()
        if not (instance.is_down and instance.record.hibernate):
            self.sweep_bell.ring()

    def swap(self, instance: Instance) -> None:
        """Bring an outdated instance up to date, unless that is under way or backing off."""
        busy = instance.transition and not instance.transition.done()
        waiting = instance.retry_in(self._clock.monotonic())
        if instance.is_outdated and not (busy or waiting or instance.closed):
            self._begin(instance, partial(self._swap, instance))

    def stop(self, instance: Instance, ending: Ending) -> None:
        instance.take(Step.STOP)
        self._begin(instance, partial(self._stop, instance, self._withdraw(instance), ending))

    def _begin(self, instance: Instance, work: Callable[[], Awaitable[None]]) -> None:
        previous, instance.booting = instance.transition, None
        if previous and previous is not asyncio.current_task():
            previous.cancel()

        async def transition() -> None:
            try:
                if previous:
                    await finishing(asyncio.wait([previous]))
                await work()
            finally:
                if instance.transition is asyncio.current_task():
                    instance.transition = None
                instance.announce()
                self.sweep_bell.ring()

        instance.transition = self._tasks.spawn(transition(), f"a change of {instance.record.host}")

    async def _start(self, instance: Instance, cause: Cause, detail: str) -> None:
        await self.room.enter(instance)
        async with self.slots.hold(instance, urgent=instance.is_awaited):
            instance.period = Period(cause, detail, self._clock.monotonic())
            starting, instance.idle_cause = usage.OF_WAKE[cause]
            instance.tally = self._meter.begin(instance.record, starting)
            self._journal.record(instance.record, EventKind.WOKE, cause=cause, detail=detail)
            worker = await self._boot_alone(instance)
        self._finish_wake(instance, worker)

    async def _boot_alone(self, instance: Instance) -> Worker | None:
        """If the first start sets the instance back, those who wait get what it ran before."""
        while True:
            tried = instance.blueprint
            worker = await self.crew.boot(instance, alone=True)
            if worker or instance.blueprint.runs_like(tried):
                return worker
            await self.crew.vacate(instance, clean=False)

    async def _restart(self, instance: Instance) -> None:
        """Keeps trying while a replaced process has work: a stop would hold everyone for that."""
        for worker in list(instance.workers):
            if worker.server.process.exited.done():
                await self.crew.retire(instance, worker)
        while instance.has_open_work and not self._must_run_alone(instance):
            if booted := await self.crew.boot(instance, alone=False):
                return self._finish_wake(instance, booted)
            with suppress(TimeoutError):
                async with asyncio.timeout(instance.retry_in(self._clock.monotonic())):
                    while instance.current_failure:
                        await instance.changed()
        await self.crew.vacate(instance, clean=False)
        return self._finish_wake(instance, await self._boot_alone(instance))

    def _finish_wake(self, instance: Instance, worker: Worker | None) -> None:
        if worker is None:
            self.stop(instance, Ending.FAILED_START)
            return
        if instance.last_served is None:
            instance.last_active = self._clock.monotonic()
        instance.take(Step.READY)
        instance.reckon(self._clock.monotonic())
        self._hand_over(instance, worker)
        self.crew.start_sidecar(instance, worker)

    async def _swap(self, instance: Instance) -> None:
        storage, serving = self.crew.storage, instance.serving
        if serving and instance.is_outdated and not storage.must_migrate(instance.blueprint):
            is_retry = instance.current_failure is not None
            await storage.before_release(serving.blueprint, instance.blueprint, is_retry=is_retry)
        if not self._must_run_alone(instance):
            async with self.slots.hold(instance, urgent=False):
                if instance.is_outdated and not self._must_run_alone(instance):
                    await self._overlap(instance)
            return
        with instance.admitting_no_tick():
            while instance.is_outdated and instance.has_open_tick:
                await instance.changed()
            async with self.slots.hold(instance, urgent=False):
                if instance.is_outdated and not instance.has_open_tick:  # or the next sweep will
                    await self._stop_and_start(instance)

    def _must_run_alone(self, instance: Instance) -> bool:
        blueprint = instance.blueprint
        served = instance.last_served
        if served and served.app.replicate != blueprint.app.replicate:
            return True  # shipping starts and stops with the data's opening
        return blueprint.app.swap == "hold" or self.crew.storage.must_migrate(blueprint)

    async def _overlap(self, instance: Instance) -> None:
        if new := await self.crew.boot(instance, alone=False):
            old = instance.serving
            assert old is not None
            self._hand_over(instance, new)
            self.crew.retire_soon(instance, old)
            await old.stop_sidecar()
            self.crew.start_sidecar(instance, new)

    async def _stop_and_start(self, instance: Instance) -> None:
        instance.take(Step.RESTART)
        self._withdraw(instance)
        if instance.tally:
            instance.tally.switch(usage.COMMAND, self._clock.monotonic())
        await self.crew.vacate(instance, clean=True)
        self._finish_wake(instance, await self._boot_alone(instance))

    def _hand_over(self, instance: Instance, worker: Worker) -> None:
        version = worker.blueprint.version
        if instance.last_served:
            self._journal.record(instance.record, EventKind.SWAPPED, version=version)
        else:
            assert instance.period is not None
            seconds = self._clock.monotonic() - instance.period.began
            facts = {"version": version, "seconds": seconds, "start": worker.server.kind}
            self._journal.record(instance.record, EventKind.READY, ago=0, **facts)
        instance.serving, instance.last_served = worker, worker.blueprint
        instance.failure = None
        instance.announce()
        self.awake[instance.record.id] = instance
        worker.server.process.exited.add_done_callback(lambda _: self._on_exit(instance, worker))

    def _withdraw(self, instance: Instance) -> Worker | None:
        self.awake.pop(instance.record.id, None)
        instance.held_for = None
        serving, instance.serving = instance.serving, None
        return serving

    def _on_exit(self, instance: Instance, worker: Worker) -> None:
        if instance.serving is not worker:
            return
        now, process, blueprint = self._clock.monotonic(), worker.server.process, worker.blueprint
        if instance.period and now - instance.period.began >= _STEADY_AFTER:
            instance.failures_in_a_row = 0
        reason = f"version {blueprint.version} crashed: it {process.ending()}"
        instance.fail(blueprint, reason, process.last_output(), now, crash=True)
        self.crew.trouble(instance, str(instance.failure))
        if any(other.is_busy for other in instance.workers - {worker}):
            instance.take(Step.RESTART)
            self._withdraw(instance)
            self._begin(instance, partial(self._restart, instance))
        else:
            self.stop(instance, Ending.CRASH)

    async def _stop(self, instance: Instance, serving: Worker | None, ending: Ending) -> None:
        began = self._clock.monotonic()
        try:
            try:
                if serving and ending in _ASKED_WHEN_DUE:
                    due = await ask_next_due(serving.server, self.crew.timeouts.next_due)
                    await self._timers.record_next_due(instance.record.id, due)
            finally:
                await self.crew.vacate(instance, clean=ending not in _UNCLEAN)
        finally:
            self._end_period(instance, ending, self._clock.monotonic() - began)

    def _end_period(self, instance: Instance, ending: Ending, seconds: float) -> None:
        instance.visits.flush(self._clock.monotonic())
        if instance.period:
            self._journal.record(instance.record, EventKind.SLEPT, ending=ending, seconds=seconds)
        if instance.tally:
            self._meter.end(instance.tally, early=ending in EARLY)
        instance.period = instance.tally = instance.last_served = None
        instance.aim()
        if ending in (Ending.IDLE, *EARLY):
            instance.failures_in_a_row = 0
        failed = ending is Ending.FAILED_START and instance.current_failure
        instance.take(Step.GAVE_UP if failed else Step.STOPPED)
        self.room.leave(instance)
