"""Shares each box's meter and audit log through the store.

Bills and audits then include boxes that are down or gone.
"""

import asyncio
from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from carlos.base import files
from carlos.base.clock import Clock
from carlos.base.jobs import Priority
from carlos.base.layout import Layout
from carlos.base.tasks import in_thread
from carlos.db.catalog import keys
from carlos.db.journal.audit import Act, Audit
from carlos.db.meter.meter import Meter, Usage
from carlos.engine.fleet.membership import Fleet
from carlos.model.fleet import SavedMeter
from carlos.storage.box_files import METERS, mirror_meter_and_audit
from carlos.storage.services import Services
from carlos.storage.snapshots.restore import restore_newest
from carlos.storage.snapshots.series import Series


class Meters:
    def __init__(self, services: Services, fleet: Fleet) -> None:
        self._services = services
        self._fleet = fleet
        self._lock = asyncio.Lock()

    async def save(self) -> None:
        await self._services.meter.catch_up()
        await self.save_as(self._fleet.me.disk, self._services.layout)

    async def save_as(self, disk: str, source: Layout) -> None:
        saved = SavedMeter(at=self._services.clock.utc())
        await mirror_meter_and_audit(self._services, source, disk)
        await self._services.catalog.commit(puts={keys.saved_meter(disk): saved})

    async def usage_of_others(
        self,
        heard: Collection[str],
        app_ids: Collection[str],
        since: float,
        until: float,
        only: str | None,
    ) -> list[dict[str, Usage]]:
        """The usage on each disk that is not in `heard`, up to when its meter was saved."""
        found = []
        async with self._lock:
            for disk, saved in list(self._fleet.view.saved_meters.items()):
                if disk not in heard and saved.at > since:
                    path = await self._fetched(disk, saved) / self._services.layout.meter.name
                    with closing(Meter(path, Clock(utc=saved.at.__float__))) as meter:
                        found.append(await meter.usage(app_ids, since, until, only))
        return found

    async def acts_of_absent(
        self, account_id: str | None, since: float, limit: int
    ) -> list[list[Act]]:
        found = []
        async with self._lock:
            for disk, saved in self._absent().items():
                if saved.at > since:
                    path = await self._fetched(disk, saved) / self._services.layout.audit.name
                    with closing(Audit(path)) as audit:
                        found.append(await audit.latest(account_id, since, limit))
        return found

    async def fetch_ahead(self) -> None:
        """Fetch absent boxes' meters now, so that a bill neither waits for the store nor fails."""
        async with self._lock:
            for disk, saved in self._absent().items():
                await self._fetched(disk, saved)

    def _absent(self) -> dict[str, SavedMeter]:
        view = self._fleet.view
        present = {peer.presence.record.disk for peer in view.present.values()}
        return {disk: saved for disk, saved in view.saved_meters.items() if disk not in present}

    async def _fetched(self, disk: str, saved: SavedMeter) -> Path:
        place = self._services.layout.meters / disk / str(saved.at)
        if not place.exists():
            series = Series(self._services.store, f"{METERS}/{disk}")
            with self._services.workspace() as work:
                await self._services.jobs.run(
                    Priority.URGENT, restore_newest, series, work / "copy"
                )
                await in_thread(files.remove_tree, place.parent)
                await in_thread(files.publish, work / "copy", place)
        return place
