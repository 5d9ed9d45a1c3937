"""The real mover of a World's box, in a fleet whose other box is only a name in the roster."""

import asyncio
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

from carlos.base import files
from carlos.db.catalog import keys
from carlos.db.catalog.interface import load
from carlos.engine.fleet.mover import Mover
from carlos.model.fleet import BoxRecord, Owner, taken_over
from carlos.model.records import DataStatus
from carlos.storage.services import Data
from carlos.storage.snapshots.restore import restore


def _member(name, capacity):
    return BoxRecord(name=name, disk=name, address=name, window=60, capacity=capacity, version="")


class TwoBoxes:
    """Stands for the fleet, its roster and its claims. Box b has room for nearly everything."""

    def __init__(self, kept):
        self.world, self.record = world, record = kept.world, kept.record
        self.me, self.view = _member("a", 1), self
        self.boxes = {"a": self.me, "b": _member("b", 100)}
        self.answer_takes = 0  # from a release until box a hears that it has applied
        self.has_released, self.claims = False, []
        self._unowned = {}  # the owner record of each

        world.stop()
        world.edit_catalog({keys.owner(record.id): Owner(box="a", disk="a", epoch=1)})
        world.start("60s")
        box, self.catalog = world.box, world.box.catalog
        box.instances.effects = replace(box.instances.effects, fleet=self)
        claims = SimpleNamespace(reconciler=box.reconciler, timers=box.timers, take=self._take)
        self.mover = Mover(self, box.declared, claims, box.instances)
        self._moving = None

    def start(self):
        self._moving = self.world.spawn(self.mover.run())

    def close(self):
        if self._moving:
            self._moving.cancel()
            self.world.run(asyncio.wait([self._moving]))

    def drain(self):
        self.boxes["a"] = self.me.but(draining=True)
        self.start()

    def take_part_alone(self):
        """Box b goes, and box a takes instances again."""
        self.boxes = {"a": self.me}
        self.mover.wakeup.set()

    @property
    def status(self):
        return self.world.run(load(self.catalog, keys.data(self.record.id), DataStatus)).record

    def claim_for_b(self):
        """Returns the status that the claim wrote."""
        status, id = taken_over(self.status, self.world.clock.utc(), None), self.record.id
        owner = Owner(box="b", disk="b", epoch=2)
        self.world.edit_catalog({keys.owner(id): owner, keys.data(id): status})
        return status

    def directory_of_b(self):
        """What the next owner would serve."""
        data = Data(self.world.box.services, self.record, self.status)
        target = self.world.layout.incoming / files.new_id()
        restore(replace(data.series, outbox=None), data.stored, target)
        return target

    # What the mover and the effects ask of a fleet.

    @property
    def takers(self):
        return [member for member in self.boxes.values() if not member.draining]

    def owner_of(self, instance_id):
        return None if instance_id in self._unowned else self.me

    def owner_record(self, instance_id):
        return self._unowned[instance_id]

    def shares(self, instance_ids):
        return Counter()

    async def commit_surely(self, conditions, puts):
        assert await self.catalog.commit(conditions=conditions, puts=puts)
        self.has_released = True
        self._unowned[self.record.id] = puts[keys.owner(self.record.id)]
        self.mover.wakeup.set()
        await asyncio.sleep(self.answer_takes)
        return True

    async def _take(self, instance_ids):
        self.claims += instance_ids
        for instance_id in instance_ids:
            del self._unowned[instance_id]
        return True
