"""Deletes each copy that has expired, with its data."""

import logging
from typing import NoReturn

from carlos.base.tasks import Wakeup, repeat
from carlos.db.catalog import keys
from carlos.db.catalog.interface import load
from carlos.engine.instances import Instances
from carlos.engine.reconciler import Reconciler
from carlos.model.records import InstanceRecord
from carlos.model.times import MINUTE

log = logging.getLogger(__name__)

_LONGEST_PAUSE = MINUTE  # so that a step of the wall clock is noticed


async def expire_copies(instances: Instances, reconciler: Reconciler) -> NoReturn:
    catalog, clock, wakeup = instances.services.catalog, instances.services.clock, Wakeup()
    reconciler.listeners.append(wakeup.set)

    async def expire(record: InstanceRecord) -> None:
        """The mark is conditional, so a copy that is renewed meanwhile stays."""
        stored = await load(catalog, keys.instance(record.app_id, record.id), InstanceRecord)
        if stored and stored.record.expires_at == record.expires_at and not stored.record.deletion:
            marked = stored.record.but(deletion="purge", generation=stored.record.generation + 1)
            if await catalog.commit(conditions=stored.unchanged, puts={stored.key: marked}):
                log.info("%s: this copy has expired, and is deleted with its data", record.host)

    async def step() -> float | None:
        pauses = []
        for record in [one for one in reconciler.mirror.instances.values() if one.expires_at]:
            if record.expires_at and not record.deletion and instances.is_own(record.id):
                if (left := record.expires_at - clock.utc()) <= 0:
                    await expire(record)
                pauses.append(min(left, _LONGEST_PAUSE) if left > 0 else _LONGEST_PAUSE)
        return min(pauses, default=None)

    await repeat(step, wakeup, "deleting expired copies")
