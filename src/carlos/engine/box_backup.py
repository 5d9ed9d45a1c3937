"""Keeps the box's releases and databases in the store, and erases what was purged."""

import asyncio
import logging
from abc import ABC, abstractmethod
from contextlib import suppress
from math import inf
from typing import NoReturn

from carlos.base.home import keep_reserve
from carlos.base.jobs import Priority
from carlos.base.tasks import first_of, in_thread
from carlos.db.catalog import keys
from carlos.db.catalog.interface import ListAgain, list_all
from carlos.db.journal.audit import Audit
from carlos.engine.instances import Instances
from carlos.model.errors import CarlosError, StoreDown
from carlos.model.instance.messages import StoreEmptied
from carlos.model.records import Identity
from carlos.model.times import MINUTE, back_off
from carlos.storage.attachment import NotOurs, hold_claim
from carlos.storage.box_files import (
    BOX_SERIES,
    erase_purged,
    mirror_meter_and_audit,
    mirror_to_store,
)
from carlos.storage.releases import RELEASES
from carlos.storage.snapshots.series import Series, series_below

log = logging.getLogger(__name__)

METER_SAVED_EVERY = 2 * MINUTE
_PROMPTLY = 1
_STATUS_WITHIN = MINUTE
_LONGEST_PAUSE = 15


class Backup(ABC):
    """A loop that saves the box's own files whenever that is due, and backs off on failure."""

    def __init__(self, instances: Instances, identity: Identity) -> None:
        self._instances = instances
        self._services = instances.services
        self._identity = identity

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
            self._instances.store_health.note(error)
            if isinstance(error, NotOurs):
                self._instances.store_health.barred = error
        except (CarlosError, OSError) as error:
            log.error("cannot save the box's own files to the store: %s", error)
        except Exception:
            log.exception("cannot save the box's own files to the store")
        else:
            self._instances.store_health.note(None)
            return True
        return False

    async def _start_over(self) -> None:
        """Have everything saved again, because the store has been emptied."""
        self._instances.tell_all(StoreEmptied())

    @abstractmethod
    async def _until_due(self) -> None: ...

    @abstractmethod
    async def _save(self) -> None: ...


class BoxBackup(Backup):
    def __init__(self, instances: Instances, identity: Identity, audit: Audit) -> None:
        super().__init__(instances, identity)
        self._audit = audit
        self._meter_saved_at = -inf
        self._saved_changes: tuple[int, int] | None = None
        self._revision = 0
        self._stale = False
        instances.on_saved.append(self._note_sleep)
        self._releases: set[str] | None = None  # those in the store, as APP_ID/RELEASE_ID

    async def run(self) -> NoReturn:
        try:
            await super().run()
        finally:
            self._meter_saved_at, self._saved_changes = -inf, None  # a stop always saves the meter

    async def _until_due(self) -> None:
        """Wait until a save is due.

        A change that a member made is saved at once, while status and next-due times can wait.
        """
        while True:
            try:
                changed = first_of(self._until_declared(), self._until_awaited())
                await asyncio.wait_for(changed, _STATUS_WITHIN)
                return await first_of(asyncio.sleep(_PROMPTLY), self._until_awaited())
            except TimeoutError:
                if self._stale or self._meter_is_due:
                    return None

    async def _until_awaited(self) -> None:
        await self._instances.effects.records_in_store.is_awaited.wait()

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
        """Save the box's files.

        Releases are stored first and erased last, so that no stored catalog lacks one. Responses
        may wait for the catalog, so it is saved at full priority, and the rest gives way to it.
        """
        store, run, epoch = self._services.store, self._services.jobs.run, self._identity.epoch
        await in_thread(keep_reserve, self._services.layout)
        records = self._instances.effects.records_in_store
        records.begin_save()
        await hold_claim(self._services, self._identity, self._start_over)
        if self._releases is None:
            self._releases = await run(Priority.URGENT, series_below, store, RELEASES)

        wanted = None
        while wanted != (wanted := await self._list_releases()):  # one may come during an upload
            for release in wanted - self._releases:
                if (root := self._services.layout.release(*release.split("/"))).exists():
                    await mirror_to_store(self._services, root, f"{RELEASES}/{release}", epoch)
                    self._releases.add(release)
        layout = self._services.layout
        databases = layout.catalog.name, layout.registry.name
        await mirror_to_store(self._services, layout.box, BOX_SERIES, epoch, databases)
        records.note_saved()
        await first_of(self._do_the_rest(self._releases, wanted), self._until_awaited())

    async def _do_the_rest(self, stored: set[str], wanted: set[str]) -> None:
        for release in stored - wanted:
            series = Series(self._services.store, f"{RELEASES}/{release}")
            await self._services.jobs.run(Priority.TRANSFER, series.erase)
            stored.discard(release)
        await erase_purged(self._services)
        if self._meter_is_due:
            await self._save_meter()

    async def _list_releases(self) -> set[str]:
        declared = await list_all(self._services.catalog, keys.RELEASES)
        self._revision, self._stale = declared.revision, False
        return {entry.key.removeprefix(keys.RELEASES) for entry in declared.entries}

    @property
    def _changes(self) -> tuple[int, int]:
        return self._services.meter.changes, self._audit.changes

    @property
    def _meter_is_due(self) -> bool:
        """Whether to save the meter.

        It can be far larger than the catalog, so it is not saved with every change.
        """
        age = self._services.clock.monotonic() - self._meter_saved_at
        return age >= METER_SAVED_EVERY and self._changes != self._saved_changes

    async def _save_meter(self) -> None:
        services, identity = self._services, self._identity
        await services.meter.catch_up()
        now, changes = services.clock.monotonic(), self._changes
        await mirror_meter_and_audit(services, services.layout, identity.id, identity.epoch)
        self._meter_saved_at, self._saved_changes = now, changes

    async def _start_over(self) -> None:
        self._releases = self._saved_changes = None
        await super()._start_over()
