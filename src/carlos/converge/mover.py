"""Takes the instances that have no owner and, on a draining box, gives its own away."""

import asyncio
import logging
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NoReturn, TypeVar

from carlos.activator import Activator, Standings
from carlos.catalog import ABSENT, Entry, Stored, keys
from carlos.converge.converger import Converger
from carlos.core.errors import CarlosError
from carlos.core.fleet import LEASE, Owner, place, taken_over
from carlos.core.records import DataStatus, InstanceRecord, NextDue, Record, Standing
from carlos.fleet import Fleet
from carlos.storage import Storage
from carlos.system.clock import Clock
from carlos.system.tasks import Bell, Tasks, repeat
from carlos.timers import Timers

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Record)

_CLAIMED_AT_ONCE = 30  # four reads and four conditions each, within a transaction's 128
_HANDED_OVER_AT_ONCE = 8
_RETRY_AFTER = 2


@dataclass(frozen=True)
class _Claim:
    record: InstanceRecord
    owner: Owner
    data: DataStatus
    standing: Standing
    next_due: float
    conditions: dict[str, int]


@dataclass
class Mover:
    fleet: Fleet
    converger: Converger
    activator: Activator
    standings: Standings
    timers: Timers
    storage: Storage
    clock: Clock
    bell: Bell = field(default_factory=Bell)
    _leaving: set[str] = field(default_factory=set)
    _tasks: Tasks = field(default_factory=Tasks)
    _turns: asyncio.Semaphore = field(
        default_factory=partial(asyncio.Semaphore, _HANDED_OVER_AT_ONCE)
    )

    async def run(self) -> NoReturn:
        await self.converger.caught_up.wait()
        try:
            await repeat(
                partial(self._step, self.clock.monotonic()), self.bell, "placing instances"
            )
        finally:
            await self._tasks.cancel()

    async def _step(self, joined_at: float) -> float | None:
        fleet, mirror = self.fleet, self.converger.mirror
        if fleet.roster.members[fleet.me.name].draining:
            for instance_id in filter(mirror.is_living, fleet.held - self._leaving):
                self._leaving.add(instance_id)
                self._tasks.spawn(self._give_away(mirror.instances[instance_id]), "a handover")
            return None
        # After an outage the others are coming back too, each with newer data than the store has.
        grace = joined_at + LEASE - self.clock.monotonic()
        orphans = [id for id in mirror.instances if not fleet.roster.owner_of(id)]
        orphans = [id for id in orphans if grace <= 0 or not self._is_of_an_absent_box(id)]
        plan = place(orphans, fleet.roster.takers, fleet.roster.shares(mirror.instances))
        own = (id for id, box in plan if box == fleet.me.name and id not in fleet.held)
        if batch := list(islice(own, _CLAIMED_AT_ONCE)):
            return 0 if await self._claim(batch) else 0.1
        return grace if grace > 0 else None

    def _is_of_an_absent_box(self, instance_id: str) -> bool:
        owner = self.fleet.roster.owners.get(instance_id)
        return owner is not None and not owner.record.released

    async def _claim(self, instance_ids: list[str]) -> bool:
        records = [self.converger.mirror.instances[id] for id in instance_ids]
        # What the roster shows is noted first: the reads must come after the old owner's end.
        former = [self._former(id) for id in instance_ids]
        wanted = [key for record in records for key in _keys_of(record)]
        found = iter(await self.fleet.catalog.get_many(wanted))
        claims = []
        for record, (owner, conditions) in zip(records, former, strict=True):
            declared, *statuses = islice(found, 4)
            if declared:
                conditions[declared.key] = declared.revision
                claims.append(self._as_claim(record, owner, conditions, *statuses))

        # Before the commit, after which a restart would trust whatever is here.
        for claim in claims:
            await self.storage.moves.set_aside(claim.record)
            await self.timers.expect(claim.record.id, claim.next_due)
        puts: dict[str, Record] = {keys.owner(claim.record.id): claim.owner for claim in claims}
        puts |= {keys.data(claim.record.id): claim.data for claim in claims}
        conditions = {key: at for claim in claims for key, at in claim.conditions.items()}
        if not (claims and await self.fleet.commit_surely(conditions, puts)):
            return False
        for claim in claims:
            self.standings.adopt(claim.record.id, claim.standing)
            self.storage.moves.adopt(claim.record, claim.data)
            if claim.owner.epoch > 1:
                log.info("%s: taken over, in epoch %d", claim.record.host, claim.owner.epoch)
        await self.converger.take_up(claim.record.id for claim in claims)
        return True

    def _former(self, instance_id: str) -> tuple[Owner | None, dict[str, int]]:
        """Its last owner, and the conditions on which that has it no longer."""
        if (stored := self.fleet.roster.owners.get(instance_id)) is None:
            return None, {keys.owner(instance_id): ABSENT}
        if stored.record.released:
            return stored.record, stored.unchanged
        namesake = self.fleet.roster.present.get(stored.record.box)
        absence = (
            namesake.presence.unchanged if namesake else {keys.presence(stored.record.box): ABSENT}
        )
        return stored.record, stored.unchanged | absence

    def _as_claim(
        self,
        record: InstanceRecord,
        former: Owner | None,
        conditions: dict[str, int],
        *statuses: Entry | None,
    ) -> _Claim:
        data, standing, next_due = statuses
        me, status = self.fleet.me, _record(data, DataStatus())
        if former:
            member = self.fleet.roster.members.get(former.box)
            left_all = member and member.disk == former.disk and member.stopped_cleanly
            lost_box = None if former.released or left_all else former.box
            status = taken_over(status, self.clock.utc(), lost_box)
        return _Claim(
            record,
            Owner(box=me.name, disk=me.disk, epoch=former.epoch + 1 if former else 1),
            status,
            _record(standing, Standing()),
            _record(next_due, NextDue(at=0)).at,
            conditions | {keys.data(record.id): data.revision if data else ABSENT},
        )

    async def _give_away(self, record: InstanceRecord) -> None:
        try:
            await self.activator.until_no_tick(record.id)  # without taking a turn from others
            async with self._turns:
                await self._hand_over(record)
        except (CarlosError, OSError) as error:
            self.storage.holding(record).complain(f"it cannot leave this box yet: {error}")
            await asyncio.sleep(_RETRY_AFTER)
        finally:
            self._leaving.discard(record.id)
            self.bell.ring()

    async def _hand_over(self, record: InstanceRecord) -> None:
        """Visitors are held from the release of the instance until another box has claimed it."""
        await self.storage.moves.save(record)  # most of the upload, while it still serves
        if not (self.fleet.roster.takers and self.converger.mirror.is_living(record.id)):
            raise CarlosError("no other box could take it")
        await self.converger.let_go(record.id)
        try:
            await self.activator.release(record.id)
            await self.storage.moves.save(record)
            await self.timers.hand_over(record.id)
            owner = self.fleet.roster.owners[record.id].record.but(released=True)
            await self.storage.moves.give_up(
                record, partial(self.fleet.commit_surely, {}, {keys.owner(record.id): owner})
            )
        except (CarlosError, OSError):
            await self.converger.take_up([record.id])
            raise
        self.standings.forget(record.id)
        log.info("%s: handed over", record.host)


def _keys_of(record: InstanceRecord) -> list[str]:
    statuses = (keys.data, keys.standing, keys.next_due)
    return [keys.instance(record.app_id, record.id), *(key(record.id) for key in statuses)]


def _record(entry: Entry | None, default: R) -> R:
    return Stored.of(entry, type(default)).record if entry else default
