"""Makes every change to a timer: first in the registry, and then as status in the catalog."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from math import inf

from carlos.base.clock import Clock
from carlos.base.files import new_id
from carlos.base.tasks import Locks
from carlos.db.catalog import keys
from carlos.db.catalog.interface import Catalog, commit_all, delete_all, list_all, load_all
from carlos.db.timers.registry import Registry, TimerChange
from carlos.model.errors import CarlosError, Conflict, NotFound, TooMany
from carlos.model.records import InstanceRecord, NextDue, OneShot
from carlos.model.run_spec import RunSpec
from carlos.model.timers import CLOCK_CORRECTION, Outcome, Status, Timer, TimerKey, status_of
from carlos.model.times import MINUTE

log = logging.getLogger(__name__)
MAX_ONE_SHOTS = 1000
_LATE_LOOKED_FOR_EVERY = 5


class Publisher:
    """Writes timers' status to the catalog. In a fleet, that of routine ticks can wait a minute."""

    def __init__(self, catalog: Catalog, clock: Clock, least_gap: float) -> None:
        self._catalog = catalog
        self._clock = clock
        self._least_gap = least_gap
        self._fired_at: dict[str, float] = {}  # when each instance's fires were last written
        self.behind: set[str] = set()

    async def publish(self, statuses: Mapping[TimerKey, Timer | None]) -> None:
        await commit_all(self._catalog, {keys.timer_status(k): t for k, t in statuses.items()})

    def puts_off(self, instance_id: str) -> bool:
        """Whether the status of a routine tick can wait. If so, the instance is noted as behind."""
        if not self._least_gap:
            return False
        if instance_id in self.behind or self.wait_for(instance_id) > 0:
            self.behind.add(instance_id)
            return True
        self.note_written(instance_id)
        return False

    def wait_for(self, instance_id: str) -> float:
        return self._fired_at.get(instance_id, -inf) + self._least_gap - self._clock.monotonic()

    def note_written(self, instance_id: str) -> None:
        self._fired_at[instance_id] = self._clock.monotonic()
        self.behind.discard(instance_id)

    def forget(self, instance_id: str) -> None:
        self._fired_at.pop(instance_id, None)
        self.behind.discard(instance_id)


class Timers:
    def __init__(
        self,
        registry: Registry,
        catalog: Catalog,
        clock: Clock,
        window: float,
        *,
        in_fleet: bool = False,
    ) -> None:
        self._registry = registry
        self._catalog = catalog
        self._clock = clock
        self._window = window
        self._in_fleet = in_fleet
        self._publisher = Publisher(catalog, clock, MINUTE if in_fleet else 0)
        # A change spans the registry and the catalog, so each instance has a lock.
        self._lock = Locks()
        self.listeners: list[Callable[[], None]] = []

    async def restore(self, instance: InstanceRecord) -> None:
        """Bring the registry up to what the catalog has acknowledged, after any crash."""
        async with self._lock(instance.id):
            rows = {timer.key: timer for timer in await self._registry.timers_of(instance.id)}
            statuses = await load_all(self._catalog, keys.timer_statuses(instance.id), Timer)
            published = {status.record.key: status.record for status in statuses}
            wanted = published | rows
            wanted = {key: timer for key, timer in wanted.items() if key.kind == "schedule"}
            for stored in await load_all(self._catalog, keys.one_shot(instance.id), OneShot):
                key = TimerKey(instance.id, "once", stored.key.rpartition("/")[2])
                known = rows.get(key) or published.get(key) or _blank(instance, key.name)
                wanted[key] = known.set_once(stored.record)
            await self._change(
                {
                    key: partial(_replace, wanted.get(key))
                    for key in {*rows, *published, *wanted}
                    if not rows.get(key) == published.get(key) == wanted.get(key)
                }
            )

    async def in_doubt(self) -> set[str]:
        """The instances that `restore` could change, found without a read for each."""
        rows = await self._registry.documents()
        statuses = (await list_all(self._catalog, keys.TIMER_STATUSES)).entries
        published = {(entry.key, entry.value) for entry in statuses}
        differing = published ^ {(keys.timer_status(key), document) for key, document in rows}
        one_shots = (await list_all(self._catalog, keys.ONE_SHOTS)).entries
        return {
            *(key.removeprefix(keys.TIMER_STATUSES).partition("/")[0] for key, _ in differing),
            *(entry.key.removeprefix(keys.ONE_SHOTS).partition("/")[0] for entry in one_shots),
            *(key.instance_id for key, _ in rows if key.kind == "once"),
        }

    async def declare(self, specs: Sequence[RunSpec]) -> None:
        """Make these instances' schedules their apps', under the present window."""

        def declared(spec: RunSpec, name: str, timer: Timer | None) -> Timer | None:
            if (schedule := spec.schedules.get(name)) is None:
                return None
            timer = timer or _blank(spec.instance, name)
            return timer.declared(schedule, self._window, self._clock.utc())

        by_id = {spec.instance.id: spec for spec in specs}
        async with AsyncExitStack() as locks:  # nothing else takes more than one
            for instance_id in by_id:
                await locks.enter_async_context(self._lock(instance_id))
            wanted = await self._registry.schedule_keys(by_id)
            wanted |= {TimerKey(id, "schedule", n) for id in by_id for n in by_id[id].schedules}
            changes = {key: partial(declared, by_id[key.instance_id], key.name) for key in wanted}
            await self._change(changes, publish_unchanged=False)

    async def set_once(self, instance: InstanceRecord, name: str, at: float, path: str) -> None:
        key = TimerKey(instance.id, "once", name)
        once = OneShot(id=new_id(), at=at, path=path)
        async with self._lock(instance.id):
            await self._refuse_declared(key)
            full = await self._registry.count_one_shots(instance.id) >= MAX_ONE_SHOTS
            if full and await self._registry.timer(key) is None:
                raise TooMany(f"{MAX_ONE_SHOTS} one-shot timers are already pending")
            await self._catalog.commit(puts={keys.one_shot(instance.id, name): once})
            await self._change({key: lambda row: (row or _blank(instance, name)).set_once(once)})

    async def cancel_once(self, instance: InstanceRecord, name: str) -> None:
        key = TimerKey(instance.id, "once", name)
        async with self._lock(instance.id):
            if await self._registry.timer(key) is None:
                await self._refuse_declared(key)
            await self._catalog.commit(deletes=[keys.one_shot(instance.id, name)])
            await self._change({key: lambda _: None})

    async def request_run(self, instance_id: str, name: str) -> None:
        def requested(timer: Timer | None) -> Timer:
            if timer is None:
                raise NotFound(f"no schedule named {name!r}", "see `carlos schedule ls`")
            return timer.run_requested(self._clock.utc())

        async with self._lock(instance_id):
            await self._change({TimerKey(instance_id, "schedule", name): requested})

    async def re_anchor(self) -> None:
        """Correct the timers after the wall clock has been set far back."""
        now = self._clock.utc()
        for key in await self._registry.keys_due_after(now + CLOCK_CORRECTION):
            async with self._lock(key.instance_id):
                change = {key: lambda timer: timer and timer.re_anchored(now)}
                await self._change(change, publish_unchanged=False)

    async def claim_due(self, busy: Collection[TimerKey]) -> tuple[list[Timer], float | None]:
        return await self._registry.claim_due(self._clock.utc(), busy)

    async def finish(self, claimed: Timer, outcome: Outcome, started_at: float) -> None:
        def delivered(timer: Timer | None) -> Timer | None:
            # It may have been removed during the delivery, and even set anew.
            if timer and timer.pending and timer.latest_occurrence == claimed.latest_occurrence:
                return timer.delivered(outcome, started_at, self._clock.utc())
            return timer

        async with self._lock(claimed.instance_id):
            assert claimed.pending is not None
            is_routine = claimed.schedule and not claimed.pending.failures
            is_routine = is_routine and status_of(claimed.pending, outcome) is not Status.RETRYING
            later = bool(is_routine) and self._publisher.puts_off(claimed.instance_id)
            if claimed.once:
                left = delivered(await self._registry.timer(claimed.key))
                if left is None or left.due_at is None:
                    await self._delete_one_shot(claimed)
            await self._change({claimed.key: delivered}, publish=not later)

    async def record_next_due(self, instance_id: str, due_at: float) -> None:
        before = await self._registry.open_next_due(instance_id) if self._in_fleet else None
        await self._registry.record_next_due(instance_id, due_at)
        if self._in_fleet and (await self._registry.open_next_due(instance_id)) != before:
            await self._publish_next_due(instance_id)

    async def publish_late(self, *, everything: bool = False) -> float:
        """Writes the status that was put off, and returns when to look again."""
        for instance_id in list(self._publisher.behind):
            if everything or self._publisher.wait_for(instance_id) <= 0:
                async with self._lock(instance_id):
                    await self._publish_rows(instance_id)
                    self._publisher.note_written(instance_id)
        return _LATE_LOOKED_FOR_EVERY

    async def publish_all(self, instance_id: str) -> None:
        """Write to the catalog all that the instance's next owner needs of its timers."""
        async with self._lock(instance_id):
            await self._publish_rows(instance_id)
            await self._publish_next_due(instance_id)

    async def expect(self, instance_id: str, next_due: float) -> None:
        """Reset the rows of an instance that is moving to or from this box.

        Only its next-due time is kept, and `restore` brings back the rest.
        """
        self._publisher.forget(instance_id)
        await self._registry.forget(instance_id)
        if next_due:
            await self._registry.record_next_due(instance_id, next_due)

    async def forget(self, instance_id: str) -> None:
        async with self._lock(instance_id):
            self._publisher.forget(instance_id)
            await self._registry.forget(instance_id)
            await delete_all(self._catalog, keys.one_shot(instance_id))
            await delete_all(self._catalog, keys.timer_statuses(instance_id))

    async def _change(
        self,
        changes: Mapping[TimerKey, TimerChange],
        *,
        publish: bool = True,
        publish_unchanged: bool = True,
    ) -> None:
        if not changes:
            return
        results = await self._registry.change(changes)
        for listener in self.listeners:
            listener()
        statuses = {
            key: after
            for key, (before, after) in results.items()
            if publish_unchanged or after != before
        }
        if publish:
            await self._publisher.publish(statuses)

    async def _delete_one_shot(self, spent: Timer) -> None:
        """Delete a one-shot that has fired from the catalog.

        This comes before its row is deleted, or `restore` would bring it back after a crash. A
        failure is only logged, because a row that stayed would fire again each second.
        """
        try:
            await self._catalog.commit(deletes=[keys.one_shot(spent.instance_id, spent.name)])
        except CarlosError as error:
            log.error("%s: the timer %s may fire again: %s", spent.host, spent.name, error)

    async def _publish_rows(self, instance_id: str) -> None:
        rows = await self._registry.timers_of(instance_id)
        await self._publisher.publish({timer.key: timer for timer in rows})

    async def _publish_next_due(self, instance_id: str) -> None:
        due = NextDue(at=await self._registry.open_next_due(instance_id) or 0)
        await self._catalog.commit(puts={keys.next_due(instance_id): due})

    async def _refuse_declared(self, key: TimerKey) -> None:
        if await self._registry.timer(key._replace(kind="schedule")):
            raise Conflict(f"{key.name!r} is a declared schedule", "give the timer another name")


def _blank(instance: InstanceRecord, name: str) -> Timer:
    return Timer(instance_id=instance.id, host=instance.host, name=name)


def _replace(new: Timer | None, _old: Timer | None) -> Timer | None:
    return new
