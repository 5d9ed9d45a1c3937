"""The doors. Everything that reaches an instance's process comes through here."""

import asyncio
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from carlos.activator.instance import Failure, Instance, Trial
from carlos.activator.lifecycle import Lifecycle
from carlos.activator.visits import Visits, path_of
from carlos.activator.worker import Stay, Worker
from carlos.core.blueprint import Blueprint
from carlos.core.errors import NotFound, Unavailable
from carlos.core.lifecycle import (
    COMMAND,
    PASSIVE,
    SIDECAR,
    TICK,
    VISITOR,
    Door,
    Ending,
    State,
    Step,
    can,
)
from carlos.core.screen import Answered, Screened
from carlos.core.timeouts import Timeouts
from carlos.core.usage import VISIT_WINDOW
from carlos.journal import Journal
from carlos.system.clock import Clock
from carlos.wire import Reply, UpstreamError

MAX_HELD = 1000


class WakeFailed(Unavailable):
    code = "start_failed"

    def __init__(self, failure: Failure, now: float) -> None:
        super().__init__(failure.reason, retry_after=max(1, math.ceil(failure.retry_at - now)))
        self.output = failure.output


class Closed(Unavailable):
    def __init__(self) -> None:
        super().__init__("the instance is being deleted or moved, or the box is shutting down")


class Activator:
    def __init__(
        self, lifecycle: Lifecycle, journal: Journal, clock: Clock, timeouts: Timeouts
    ) -> None:
        self._lifecycle = lifecycle
        self._journal = journal
        self._clock = clock
        self._timeouts = timeouts
        self.routes: dict[str, Instance] = {}
        self._closed = False
        self.instances: dict[str, Instance] = {}
        self.always_on: set[Instance] = set()

    async def visit(
        self, host: str, target: bytes, user_agent: bytes, method: bytes = b"GET"
    ) -> Stay:
        instance = self._route(host)
        if instance.screen and (screened := instance.screen.judge(method, target)):
            return self._without_waking(instance, screened)
        worker = instance.serving or await self._hold_visitor(instance, target)
        visit = target, user_agent
        instance.in_flight += 1
        instance.visits.begin(now := self._clock.monotonic(), visit)
        if instance.visits.open == 1:
            instance.reckon(now)
        return Stay(worker, VISITOR, partial(self._leave, instance), visit)

    def sidecar(self, host: str) -> Stay:
        instance = self._route(host)
        if instance.serving is None:
            raise Unavailable("a sidecar's request does not wake an instance")
        return self._admit(instance, instance.serving, SIDECAR)

    async def tick(
        self,
        instance_id: str,
        timer: str,
        path: str,
        headers: Mapping[str, str],
        on_send: Callable[[], None],
    ) -> Reply:
        """Raises WakeFailed, Closed or UpstreamError."""
        instance = self.find(instance_id)
        worker = instance.serving
        if worker is None or instance.ticks_wait:
            worker = await self._hold(instance, TICK, timer)
        stay = self._admit(instance, worker, TICK)
        try:
            on_send()
            return await worker.server.call("POST", path, headers)
        except UpstreamError:
            if instance.closed:
                raise Closed from None
            raise
        finally:
            stay.leave()

    async def confirm(self, instance_id: str, command: str) -> None:
        """Return once the instance's present blueprint has answered. Raises WakeFailed."""
        instance = self.find(instance_id)
        if instance.current_failure:
            instance.failure = None  # a person who asks need not wait out the back-off
        if instance.is_set_back:
            instance.standing = instance.standing.but(setback=None)
            self._lifecycle.aim(instance)
        await self._hold(instance, COMMAND, command, up_to_date=True)
        if instance.is_set_back and instance.trouble:
            raise WakeFailed(instance.trouble, self._clock.monotonic())

    async def enter_for_command(self, instance_id: str, command: str) -> Stay:
        """Wakes it and holds it awake, as a tick does. Raises WakeFailed."""
        instance = self.find(instance_id)
        worker = instance.serving or await self._hold(instance, COMMAND, command)
        return self._admit(instance, worker, COMMAND)

    async def interrupt(self, instance_id: str, has_data_open: Callable[[], bool]) -> None:
        """Stop it once no tick is open. A swap that is under way may let go of the data first."""
        instance = self.find(instance_id)
        with instance.admitting_no_tick():
            while has_data_open():
                if instance.state is State.AWAKE and not instance.has_open_tick:
                    self._lifecycle.stop(instance, Ending.COMMAND)
                await instance.changed()

    async def try_out(self, instance_id: str, trial: Trial, command: str) -> None:
        """Run a change on this instance alone, and commit it if it answers. Raises WakeFailed.

        Nothing is stored before that, so a crash of the box ends the trial.
        """
        instance = self.find(instance_id)
        while instance.trial:
            await instance.changed()
        instance.trial = trial
        self._lifecycle.aim(instance)
        try:
            await self.confirm(instance_id, command)
            await trial.commit()  # in case it needed no new process
        finally:
            instance.trial = None
            self._lifecycle.aim(instance)

    def waits_for_room(self, instance: Instance) -> bool:
        return self._lifecycle.room.keeps_waiting(instance)

    def find(self, instance_id: str) -> Instance:
        instance = self.instances.get(instance_id)
        if instance is None or instance.closed:
            raise Closed
        return instance

    def declare(self, blueprint: Blueprint) -> None:
        record = blueprint.instance
        instance = self.instances.get(record.id)
        if instance is None:
            standing = self._lifecycle.crew.standings.of(record.id)
            instance = Instance(blueprint, standing, Visits(record, self._journal, self._clock))
            instance.closed = self._closed
            self.instances[record.id] = instance
        self._unroute(instance)
        instance.declared = blueprint
        self.routes.update(dict.fromkeys(record.hosts, instance))
        if record.hibernate:
            self.always_on.discard(instance)
        else:
            self.always_on.add(instance)
        self._lifecycle.aim(instance)

    async def remove(self, instance_id: str) -> None:
        if instance := self.instances.get(instance_id):
            await self._drop(instance, Ending.DELETED)
            self._lifecycle.crew.standings.forget(instance_id)

    async def until_no_tick(self, instance_id: str) -> None:
        """Until none is open. Commands count as ticks."""
        if instance := self.instances.get(instance_id):
            with instance.admitting_no_tick():
                while instance.has_open_tick:
                    await instance.changed()

    async def release(self, instance_id: str) -> None:
        """Stop it for another box, and cut no tick."""
        await self.until_no_tick(instance_id)
        if instance := self.instances.get(instance_id):
            await self._drop(instance, Ending.MOVED)

    async def shut_down(self) -> None:
        """Admit nothing more, let open work finish, and stop every instance."""
        self._closed = True
        for instance in self.instances.values():
            instance.closed = True
        running = [instance for instance in self.instances.values() if not instance.is_down]
        await asyncio.gather(*(self._close(instance, Ending.SHUTDOWN) for instance in running))

    async def _drop(self, instance: Instance, ending: Ending) -> None:
        self._unroute(instance)
        await self._close(instance, ending)
        self.always_on.discard(instance)
        self.instances.pop(instance.record.id, None)

    def _unroute(self, instance: Instance) -> None:
        for host in instance.record.hosts:
            if self.routes.get(host) is instance:  # another may have taken it over already
                del self.routes[host]

    def _route(self, host: str) -> Instance:
        instance = self.routes.get(host)
        if instance is None:
            raise NotFound(f"no instance at {host}")
        if instance.closed:
            raise Closed
        return instance

    def _without_waking(self, instance: Instance, screened: Screened) -> Stay:
        if screened is Screened.BLOCKED:
            raise Answered(404, "not found")
        if instance.serving:
            return self._admit(instance, instance.serving, PASSIVE)
        if (failure := instance.current_failure) and not failure.crash:
            raise WakeFailed(failure, self._clock.monotonic())
        raise Answered(200, "asleep")

    def _admit(self, instance: Instance, worker: Worker, door: Door) -> Stay:
        instance.in_flight += door.counts
        stay = Stay(worker, door, partial(self._leave, instance))
        instance.reckon(self._clock.monotonic())
        return stay

    def _leave(self, instance: Instance, stay: Stay) -> None:
        door, now = stay.door, self._clock.monotonic()
        if door.stamps:
            instance.last_active, instance.idle_cause = now, VISIT_WINDOW
            instance.visits.end(now, stay.visit)
            if tally := instance.tally:
                tally.requests += 1
                tally.egress += stay.sent
        if not instance.visits.open:
            instance.reckon(now)
        self._count_out(instance, door)

    def _count_out(self, instance: Instance, door: Door) -> None:
        instance.in_flight -= door.counts
        if instance.closed:
            instance.announce()
        elif door.counts and not door.stamps:
            instance.announce()
            self._lifecycle.sweep_bell.ring()  # no new window began, so it may sleep right now

    async def _hold_visitor(self, instance: Instance, target: bytes) -> Worker:
        if instance.held_visitors >= MAX_HELD:
            raise Unavailable(f"more than {MAX_HELD} requests are waiting for this instance")
        instance.held_visitors += 1
        self._lifecycle.room.hurry(instance)
        self._lifecycle.slots.hurry(instance)
        try:
            return await self._hold(instance, VISITOR, path_of(target))
        finally:
            instance.held_visitors -= 1

    async def _hold(
        self, instance: Instance, door: Door, detail: str, *, up_to_date: bool = False
    ) -> Worker:
        """Wait, in flight, until a process takes work. All who wait share one wake."""
        instance.in_flight += 1
        try:
            while (
                instance.serving is None
                or (up_to_date and instance.is_outdated)
                or (door is TICK and instance.ticks_wait)
            ):
                self._urge_on(instance, door, detail)
                await instance.changed()
            return instance.serving
        finally:
            self._count_out(instance, door)

    def _urge_on(self, instance: Instance, door: Door, detail: str) -> None:
        now = self._clock.monotonic()
        failure = instance.current_failure
        if failure and not failure.crash and failure.retry_at > now:
            raise WakeFailed(failure, now)
        if instance.closed and instance.state is not State.WAKING:
            raise Closed
        if instance.is_down:
            assert door.wakes_as is not None
            self._lifecycle.wake(instance, door.wakes_as, detail)
        else:
            self._lifecycle.swap(instance)

    async def _close(self, instance: Instance, ending: Ending) -> None:
        instance.closed = True
        instance.announce()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._timeouts.drain):
                while instance.in_flight:
                    await instance.changed()
        if can(instance.state, Step.STOP):
            self._lifecycle.stop(instance, ending)
        for worker in instance.workers:
            if worker.is_busy:
                worker.cut()
        while not instance.is_down:
            await instance.changed()
