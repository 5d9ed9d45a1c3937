"""Saves a fleet box's meter, and erases from the store what was purged or pruned.

The catalog is not saved, because etcd keeps it.
"""

import asyncio
from contextlib import suppress

from carlos.base.home import keep_reserve
from carlos.base.jobs import Priority
from carlos.base.tasks import in_thread
from carlos.db.catalog import keys
from carlos.db.catalog.interface import ListAgain, list_all
from carlos.engine.box_backup import METER_SAVED_EVERY, Backup
from carlos.engine.fleet.meters import Meters
from carlos.engine.instances import Instances
from carlos.model.records import Identity
from carlos.model.times import HOUR
from carlos.storage.attachment import hold_claim
from carlos.storage.box_files import erase_purged
from carlos.storage.releases import RELEASES
from carlos.storage.snapshots.series import Series, series_below


class FleetBackup(Backup):
    def __init__(self, instances: Instances, identity: Identity, meters: Meters) -> None:
        super().__init__(instances, identity)
        self._meters = meters
        self._revision = 0
        self._unwanted: set[str] = set()
        self._tidied_at = self._services.clock.monotonic()

    async def _until_due(self) -> None:
        with suppress(ListAgain, TimeoutError):
            async with asyncio.timeout(METER_SAVED_EVERY):
                await self._services.catalog.watch(keys.purged(), self._revision)
        await asyncio.sleep(1)

    async def _save(self) -> None:
        await in_thread(keep_reserve, self._services.layout)
        await hold_claim(self._services, self._identity, self._start_over)
        await self._meters.save()
        self._revision = (await self._services.catalog.page(keys.purged(), limit=1)).revision
        await erase_purged(self._services)
        await self._meters.fetch_ahead()
        if self._services.clock.monotonic() - self._tidied_at >= HOUR:
            self._tidied_at = self._services.clock.monotonic()
            await self._erase_old_releases()

    async def _erase_old_releases(self) -> None:
        """Erase the releases that the catalog lacked twice in a row.

        Once is not enough, because a new release reaches the store before the catalog.
        """
        store, run = self._services.store, self._services.jobs.run
        stored = await run(Priority.TRANSFER, series_below, store, RELEASES)
        declared = (await list_all(self._services.catalog, keys.RELEASES)).entries
        unwanted = stored - {entry.key.removeprefix(keys.RELEASES) for entry in declared}
        for release in unwanted & self._unwanted:
            await run(Priority.TRANSFER, Series(store, f"{RELEASES}/{release}").erase)
        self._unwanted = unwanted
