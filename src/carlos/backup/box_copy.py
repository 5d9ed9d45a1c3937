"""Keeps the releases, the catalog and the timers in the store, and erases what was purged."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from carlos.backup.attachment import NotOurs, hold_claim
from carlos.blobs import StoreDown
from carlos.catalog import ListAgain, keys, list_all
from carlos.core.durations import MINUTE, back_off
from carlos.core.errors import CarlosError
from carlos.core.records import Identity
from carlos.core.snapshots import Occasion, Snapshot
from carlos.snapshots import Contents, Order, Series, mirror, series_below
from carlos.storage import Storage
from carlos.system.helpers import Lane
from carlos.system.home import keep_reserve
from carlos.system.tasks import in_thread

log = logging.getLogger(__name__)

BOX_SERIES = "box"
RELEASES = "releases"
_PROMPTLY = 1
_STATUS_WITHIN = MINUTE
_LONGEST_PAUSE = 15


class BoxCopy:
    def __init__(self, storage: Storage, identity: Identity) -> None:
        self._storage = storage
        self._services = storage.services
        self._identity = identity
        self._revision = 0
        self._stale = False
        storage.listeners.append(self._note_sleep)
        self._releases: set[str] | None = None  # those in the store, as APP_ID/RELEASE_ID

    async def run(self) -> NoReturn:
        failures = 0
        while True:
            if await self.try_to_save():
                failures = 0
                await self._until_due()
            else:
                failures += 1
                await asyncio.sleep(back_off(failures, longest=_LONGEST_PAUSE))

    async def try_to_save(self) -> bool:
        try:
            await self._save()
        except StoreDown as error:
            self._storage.uploader.note(error)
            if isinstance(error, NotOurs):
                self._storage.uploader.barred = error
        except (CarlosError, OSError) as error:
            log.error("cannot save the catalog to the store: %s", error)
        except Exception:
            log.exception("cannot save the catalog to the store")
        else:
            self._storage.uploader.note(None)
            return True
        return False

    async def _until_due(self) -> None:
        """What a member was told is recorded goes at once. Status and next-due times can wait."""
        while True:
            try:
                await asyncio.wait_for(self._until_declared(), _STATUS_WITHIN)
                return await asyncio.sleep(_PROMPTLY)
            except TimeoutError:
                if self._stale:
                    return None

    async def _until_declared(self) -> None:
        with suppress(ListAgain):
            while True:
                changes = await self._services.catalog.watch("", self._revision)
                if not all(change.key.startswith(keys.STATUS) for change in changes):
                    return
                self._revision, self._stale = changes[-1].revision, True

    def _note_sleep(self) -> None:
        self._stale = True

    async def _save(self) -> None:
        """Releases come first and go last, so that no stored catalog lacks one."""
        catalog, store = self._services.catalog, self._services.store
        run = self._services.helpers.run
        await in_thread(keep_reserve, self._services.layout)
        declared = await list_all(catalog, keys.RELEASES)
        self._revision, self._stale = declared.revision, False
        wanted = {entry.key.removeprefix(keys.RELEASES) for entry in declared.entries}
        await hold_claim(self._services, self._identity, self._start_over)
        if self._releases is None:
            self._releases = await run(Lane.TRANSFER, series_below, store, RELEASES)

        for release in wanted - self._releases:
            if (root := self._services.layout.release(*release.split("/"))).exists():
                await self._mirror(root, f"{RELEASES}/{release}", None)
                self._releases.add(release)
        layout = self._services.layout
        await self._mirror(layout.box, BOX_SERIES, (layout.catalog.name, layout.registry.name))

        for release in self._releases - wanted:
            await run(Lane.TRANSFER, Series(store, f"{RELEASES}/{release}").erase)
            self._releases.discard(release)
        for entry in (await list_all(catalog, keys.purged())).entries:
            instance_id = entry.key.removeprefix(keys.purged())
            await run(Lane.TRANSFER, Series.of_instance(store, instance_id).erase)
            await catalog.commit(deletes=[entry.key])

    async def _start_over(self) -> None:
        self._releases = None
        await self._storage.save_all_anew()

    async def _mirror(self, root: Path, prefix: str, databases: tuple[str, ...] | None) -> None:
        now = int(self._services.clock.utc())
        order = Order(
            root=root,
            snapshot=Snapshot(self._identity.epoch, 0, now, Occasion.ONLINE),
            series=Series(self._services.store, prefix),
            known=Contents(databases or ()),
            only=databases,
        )
        with self._services.workspace() as work:
            await self._services.helpers.run(Lane.TRANSFER, mirror, order, work)
