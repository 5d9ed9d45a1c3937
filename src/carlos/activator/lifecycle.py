"""Carries out the transitions: wake, swap and stop.

Each public method changes the state at once, without awaiting, and leaves the slow part to the
instance's one `transition` task. A new transition cancels the one before it. That is safe
because every process is in `instance.workers` from its spawn, and a stop retires them all.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from carlos.activator.instance import Instance, Period
from carlos.activator.next_due import ask_next_due
from carlos.activator.runtime import Runtime
from carlos.activator.slots import StartSlots
from carlos.activator.worker import Worker
from carlos.core.blueprint import Blueprint
from carlos.core.durations import MINUTE
from carlos.core.errors import CarlosError
from carlos.core.lifecycle import Cause, Ending, State, Step
from carlos.core.timeouts import Timeouts
from carlos.journal import EventKind, Journal
from carlos.process import Supervisor, exit_in_words, until_ready
from carlos.registry import Registry
from carlos.storage import Storage
from carlos.system.clock import Clock
from carlos.system.tasks import Bell, Tasks

log = logging.getLogger(__name__)

_STEADY_AFTER = MINUTE
_UNCLEAN = (Ending.CRASH, Ending.FAILED_START)


class Lifecycle:
    def __init__(
        self,
        runtime: Runtime,
        storage: Storage,
        registry: Registry,
        journal: Journal,
        clock: Clock,
        timeouts: Timeouts,
        concurrent_starts: int,
    ) -> None:
        self._runtime = runtime
        self._storage = storage
        self._registry = registry
        self._journal = journal
        self._clock = clock
        self._timeouts = timeouts
        self._tasks = Tasks()
        self.slots = StartSlots(concurrent_starts, timeouts.start_slot)
        self.awake: dict[str, Instance] = {}
        self.sweep_bell = Bell()

    def wake(self, instance: Instance, cause: Cause, detail: str) -> None:
        instance.take(Step.WAKE)
        self._begin(instance, partial(self._start, instance, cause, detail))

    def aim(self, instance: Instance) -> None:
        """Take note of what the instance should run now, and give up a start of anything else."""
        declared, trial = instance.declared, instance.on_trial
        instance.blueprint = declared.with_release(trial) if trial else declared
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
                    await asyncio.wait([previous])
                await work()
            finally:
                if instance.transition is asyncio.current_task():
                    instance.transition = None
                instance.announce()
                self.sweep_bell.ring()

        instance.transition = self._tasks.spawn(transition(), f"a change of {instance.record.host}")

    async def _start(self, instance: Instance, cause: Cause, detail: str) -> None:
        urgent = instance.held_visitors > 0 or cause is Cause.COMMAND
        async with self.slots.hold(instance, urgent=urgent):
            instance.period = Period(cause, detail, self._clock.monotonic())
            self._journal.record(instance.record, EventKind.WOKE, cause=cause, detail=detail)
            worker = await self._boot(instance, first=self._open)
        self._finish_wake(instance, worker)

    async def _open(self, blueprint: Blueprint) -> None:
        await self._storage.open(blueprint)
        await self._runtime.open(blueprint)

    async def _restart(self, instance: Instance) -> None:
        """Keeps trying while a replaced process has work: a stop would hold everyone for that."""
        for worker in list(instance.workers):
            if worker.server.process.exited.done():
                await self._retire(instance, worker)
        while not (booted := await self._boot(instance)) and instance.has_open_work:
            with suppress(TimeoutError):
                async with asyncio.timeout(instance.retry_in(self._clock.monotonic())):
                    while instance.current_failure:
                        await instance.changed()
        self._finish_wake(instance, booted)

    def _finish_wake(self, instance: Instance, worker: Worker | None) -> None:
        if worker is None:
            self.stop(instance, Ending.FAILED_START)
            return
        assert instance.period is not None
        instance.last_active = self._clock.monotonic()
        instance.take(Step.READY)
        self._hand_over(instance, worker)
        self._start_sidecar(instance, worker)
        seconds = instance.last_active - instance.period.began
        version = worker.blueprint.version
        self._journal.record(instance.record, EventKind.READY, version=version, seconds=seconds)

    async def _swap(self, instance: Instance) -> None:
        if instance.is_outdated:
            await self._storage.before_release(instance.blueprint)
        async with self.slots.hold(instance, urgent=False):
            new = await self._boot(instance) if instance.is_outdated else None
        if new is None:
            return
        old = instance.serving
        assert old is not None
        self._hand_over(instance, new)
        self._journal.record(instance.record, EventKind.SWAPPED, version=new.blueprint.version)
        self._tasks.spawn(self._retire(instance, old), f"retiring {instance.record.host}")
        await old.stop_sidecar()
        self._start_sidecar(instance, new)

    async def _boot(
        self, instance: Instance, first: Callable[[Blueprint], Awaitable[None]] | None = None
    ) -> Worker | None:
        """A new process that answers, or None with the failure noted."""
        blueprint, worker = instance.blueprint, None
        try:
            if first:
                await first(blueprint)
                blueprint = instance.blueprint  # fetching the data may have taken a while
            worker = Worker(blueprint, self._runtime.start_server(blueprint))
            instance.workers.add(worker)
            instance.booting = blueprint
            await until_ready(worker.server, blueprint.app.health, self._timeouts.ready)
        except BaseException as error:
            if worker:
                self._tasks.spawn(self._retire(instance, worker), "ending an unready process")
            if not isinstance(error, Exception):
                raise
            if not isinstance(error, CarlosError | OSError):
                log.exception("%s: unexpected failure of a start", instance.record.host)
            self._note_failure(instance, blueprint, worker, str(error))
            return None
        finally:
            instance.booting = None
        return worker

    def _hand_over(self, instance: Instance, worker: Worker) -> None:
        instance.serving = worker
        instance.failure = None
        instance.announce()
        self.awake[instance.record.id] = instance
        worker.server.process.exited.add_done_callback(lambda _: self._on_exit(instance, worker))

    def _withdraw(self, instance: Instance) -> Worker | None:
        self.awake.pop(instance.record.id, None)
        instance.held_for = None
        serving, instance.serving = instance.serving, None
        return serving

    def _start_sidecar(self, instance: Instance, worker: Worker) -> None:
        if worker.blueprint.app.sidecar:
            worker.sidecar = Supervisor(
                lambda: self._runtime.start_sidecar(worker.blueprint, worker.server),
                lambda ending: self._trouble(instance, f"the sidecar {ending}"),
            )

    def _on_exit(self, instance: Instance, worker: Worker) -> None:
        if instance.serving is not worker:
            return
        if instance.period and self._clock.monotonic() - instance.period.began >= _STEADY_AFTER:
            instance.failures_in_a_row = 0
        ending = exit_in_words(worker.server.process.exited.result())
        self._note_failure(instance, worker.blueprint, worker, f"crashed: it {ending}")
        if any(other.is_busy for other in instance.workers - {worker}):
            instance.take(Step.RESTART)
            self._withdraw(instance)
            self._begin(instance, partial(self._restart, instance))
        else:
            self.stop(instance, Ending.CRASH)

    async def _stop(self, instance: Instance, serving: Worker | None, ending: Ending) -> None:
        try:
            try:
                if serving and ending in (Ending.IDLE, Ending.SHUTDOWN, Ending.COMMAND):
                    due = await ask_next_due(serving.server, self._timeouts.next_due)
                    await self._registry.record_next_due(instance.record.id, due)
            finally:
                await asyncio.gather(*(self._retire(instance, w) for w in set(instance.workers)))
                await self._runtime.close(instance.blueprint)
                await self._storage.close(instance.record, clean=ending not in _UNCLEAN)
        finally:
            self._end_period(instance, ending)

    def _end_period(self, instance: Instance, ending: Ending) -> None:
        instance.visits.flush(self._clock.monotonic())
        if instance.period:
            self._journal.record(instance.record, EventKind.SLEPT, ending=ending)
        instance.period = None
        if ending is Ending.IDLE:
            instance.failures_in_a_row = 0
        failed = ending is Ending.FAILED_START and instance.current_failure
        instance.take(Step.GAVE_UP if failed else Step.STOPPED)

    async def _retire(self, instance: Instance, worker: Worker) -> None:
        await worker.retire(self._timeouts.drain)
        instance.workers.discard(worker)

    def _note_failure(
        self, instance: Instance, blueprint: Blueprint, worker: Worker | None, what: str
    ) -> None:
        reason = f"version {blueprint.version} {what}" if worker else what
        output = worker.server.process.last_output() if worker else ""
        crash = worker is not None and worker is instance.serving
        instance.fail(blueprint, reason, output, self._clock.monotonic(), crash=crash)
        self._trouble(instance, str(instance.failure))

    def _trouble(self, instance: Instance, message: str) -> None:
        self._journal.record(instance.record, EventKind.TROUBLE, message=message)
