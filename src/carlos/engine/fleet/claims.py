"""Claims instances that have no owner, many in one transaction."""

import logging
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from carlos.db.catalog import keys
from carlos.db.catalog.interface import ABSENT, Entry, Stored
from carlos.db.timers.timers import Timers
from carlos.engine.fleet.membership import Fleet
from carlos.engine.instances import Instances
from carlos.engine.reconciler import Reconciler
from carlos.model.fleet import Owner, lost_box, taken_over
from carlos.model.records import DataStatus, InstanceRecord, LastGood, NextDue, Record
from carlos.storage.installing import set_aside
from carlos.storage.services import Data

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Record)

CLAIMED_AT_ONCE = 30  # four reads and four conditions each, within a transaction's 128


@dataclass(frozen=True)
class _Claim:
    record: InstanceRecord
    owner: Owner
    data: DataStatus
    last_good: LastGood
    next_due: float
    conditions: dict[str, int]


@dataclass(frozen=True)
class Claims:
    fleet: Fleet
    reconciler: Reconciler
    timers: Timers
    instances: Instances

    async def take(self, instance_ids: list[str]) -> bool:
        """Claim all these instances, or none if another box was first. Returns whether it did."""
        records = [self.reconciler.mirror.instances[id] for id in instance_ids]
        # Note the former owners first, so that the reads below come after their last writes.
        former = [self._former(id) for id in instance_ids]
        wanted = [key for record in records for key in _keys_of(record)]
        found = iter(await self.fleet.catalog.get_many(wanted))
        claims = []
        for record, (owner, conditions) in zip(records, former, strict=True):
            declared, *statuses = islice(found, 4)
            if declared:
                conditions[declared.key] = declared.revision
                claims.append(self._as_claim(record, owner, conditions, *statuses))

        # Set old files aside first. After the commit, a restart would trust whatever is here.
        for claim in claims:
            await set_aside(Data(self.instances.services, claim.record, claim.data))
            await self.timers.expect(claim.record.id, claim.next_due)
        puts: dict[str, Record] = {keys.owner(claim.record.id): claim.owner for claim in claims}
        puts |= {keys.data(claim.record.id): claim.data for claim in claims}
        conditions = {key: at for claim in claims for key, at in claim.conditions.items()}
        if not (claims and await self.fleet.commit_surely(conditions, puts)):
            return False
        revision = await self._revision_of(claims[0])
        for claim in claims:
            self.instances.adopt(claim.record, claim.data, claim.last_good, revision)
            if claim.owner.epoch > 1:
                log.info("%s: taken over, in epoch %d", claim.record.host, claim.owner.epoch)
        await self.reconciler.take_up(claim.record.id for claim in claims)
        return True

    async def _revision_of(self, claim: _Claim) -> int:
        """The revision at which a claim was committed, once the fleet view shows it."""
        view = self.fleet.view
        while not ((now := view.owners.get(claim.record.id)) and now.record == claim.owner):
            await view.changed.wait()
        return now.revision

    def _former(self, instance_id: str) -> tuple[Owner | None, dict[str, int]]:
        """An instance's last owner, and the commit conditions that prove it has let go."""
        if (stored := self.fleet.view.owners.get(instance_id)) is None:
            return None, {keys.owner(instance_id): ABSENT}
        if stored.record.released:
            return stored.record, stored.unchanged
        namesake = self.fleet.view.present.get(stored.record.box)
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
        data, last_good, next_due = statuses
        me, status = self.fleet.me, _record(data, DataStatus())
        if former:
            now = self.instances.services.clock.utc()
            status = taken_over(status, now, lost_box(former, self.fleet.view.boxes))
        return _Claim(
            record,
            Owner(box=me.name, disk=me.disk, epoch=former.epoch + 1 if former else 1),
            status,
            _record(last_good, LastGood()),
            _record(next_due, NextDue(at=0)).at,
            conditions | {keys.data(record.id): data.revision if data else ABSENT},
        )


def _keys_of(record: InstanceRecord) -> list[str]:
    statuses = (keys.data, keys.last_good, keys.next_due)
    return [keys.instance(record.app_id, record.id), *(key(record.id) for key in statuses)]


def _record(entry: Entry | None, default: R) -> R:
    return Stored.of(entry, type(default)).record if entry else default
