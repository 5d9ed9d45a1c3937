"""What happens to an instance's data as it wakes, runs, stops and is deleted."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager, suppress

from carlos.blobs import StoreDown
from carlos.catalog import entries_below, keys
from carlos.core.blueprint import Blueprint
from carlos.core.durations import MINUTE
from carlos.core.errors import CarlosError, NotFound
from carlos.core.records import DataStatus, InstanceRecord, Record, Release
from carlos.core.snapshots import Occasion
from carlos.snapshots import Contents, Damaged, Survey, settle, survey
from carlos.storage.custody import Custody, Finding
from carlos.storage.holding import Holding, Services
from carlos.storage.local import sizes_if_saved
from carlos.storage.migrations import Migrations, migrated
from carlos.storage.moves import Moves
from carlos.storage.replacer import Replacer
from carlos.storage.saver import Saver
from carlos.storage.shipper import Shipper
from carlos.storage.uploader import CARRIERS, Uploader
from carlos.system import files, progress
from carlos.system.helpers import Lane
from carlos.system.layout import DATABASE_NAME
from carlos.system.tasks import Bell, Tasks, cancel, finishing, in_thread, repeat

_NO_DATA_YET = DataStatus()
UNSAVED_AT_MOST = 5 * MINUTE
_BATCH = 1000
_QUICK_CHECKPOINT = 16 * 2**20  # a longer WAL is left for the app, so that no visitor waits


class Storage:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.custody = Custody(services)
        self.uploader = Uploader(services, self._save_soon)
        self.saver = Saver(services, self.custody, self.uploader, self._note_unsaved)
        self.replacer = Replacer(
            services, self.custody, self.saver, self.uploader, self._note_unsaved
        )
        self.migrations = Migrations(services, self.custody, self.saver)
        self.holdings: dict[str, Holding] = {}
        self.moves = Moves(services, self.holdings, self.custody, self.saver, self.uploader)
        self._statuses: dict[str, DataStatus] = {}
        self._loops = Tasks()
        self._go_round = Bell()
        self._resumed = asyncio.Event()
        self.listeners = self.uploader.listeners  # told when a copy may have become droppable

    def holding(self, record: InstanceRecord) -> Holding:
        if (holding := self.holdings.get(record.id)) is None:
            status = self._statuses.pop(record.id, _NO_DATA_YET)
            holding = self.holdings[record.id] = Holding(self.services, record, status)
        return holding

    @asynccontextmanager
    async def running(
        self, records: Iterable[InstanceRecord], patience: float
    ) -> AsyncIterator[None]:
        """Leaving saves all data, unless that makes no progress for `patience` seconds."""
        catalog = self.services.catalog
        async for key, value, _ in entries_below(catalog, keys.data()):
            self._statuses[key.removeprefix(keys.data())] = DataStatus.model_validate_json(value)
        for record in records:
            self.holding(record).report_size()
        self._statuses = {}
        self._doubt_all()
        self._loops.spawn(repeat(self._resume, self._go_round, "catching up"), "catching up")
        for _ in range(CARRIERS):
            self._loops.spawn(self.uploader.carry(), "uploading")
        try:
            yield
        finally:
            with suppress(TimeoutError, StoreDown):
                await progress.unless_stalled(self._save_what_is_owed(), patience)
            await self._loops.cancel()
            await self.services.tasks.cancel()

    async def open(self, blueprint: Blueprint) -> None:
        """Return once the app may start on its data directory. Raises CarlosError."""
        holding = self.holding(blueprint.instance)
        if holding.in_doubt:  # this may cancel the park that would settle that, and then fail
            self._note_unsaved(holding)
        async with holding.ahead_of_chores():
            finding = await self.custody.sound_copy(holding)
            holding.migrated = migrated(finding.label)
            ran = holding.version or finding.label.about.get("version")
            if self.must_migrate(blueprint):
                await self.migrations.prepare(holding, blueprint)
            elif ran not in (None, blueprint.version):
                await self._finish_saving(holding, finding)
            await in_thread(holding.local.mark_awake)
            holding.running, holding.migrating = True, self.must_migrate(blueprint)
            holding.sealed, holding.version = None, blueprint.version
            state = finding.look.survey
            is_saved = finding.label.fingerprint == state.fingerprint or not state.has_database
            is_behind, holding.is_shipped = not (is_saved or holding.is_shipped), False
            if (shipping := self.services.shipping) and blueprint.app.replicate:
                holding.shipment = Shipper(self.services, shipping, holding, is_behind=is_behind)
            holding.left_unshipped = None
        self._note_unsaved(holding)

    def migrations_owed(self, blueprint: Blueprint) -> list[Release]:
        """Known once the instance's data has been opened."""
        return blueprint.migrations_after(self.holding(blueprint.instance).migrated)

    def must_migrate(self, blueprint: Blueprint) -> bool:
        return bool(self.migrations_owed(blueprint))

    async def keep_migration(self, blueprint: Blueprint) -> None:
        """Without this, the data goes back to how `open` found it."""
        await self.migrations.keep(self.holding(blueprint.instance), blueprint)

    async def before_release(self, old: Blueprint, new: Blueprint, *, is_retry: bool) -> None:
        """A running instance is about to change. A failure here does not prevent that."""
        holding = self.holding(new.instance)
        if old.version != new.version:
            # Retries come every minute, and must not push out the deliberate snapshots.
            occasion = Occasion.ONLINE if is_retry else Occasion.BEFORE_RELEASE
            holding.version = old.version
            await self._reported(holding, self.saver.save(holding, occasion))
            holding.version = new.version

    async def close(self, record: InstanceRecord, *, clean: bool) -> None:
        """No process is left. The park goes on in the background."""
        holding = self.holding(record)
        if holding.running:
            try:
                if shipment := holding.shipment:
                    await finishing(shipment.stop())
                if clean and not holding.migrating:
                    await self._reported(holding, self._seal(holding))
            finally:
                holding.running = holding.migrating = False
                holding.shipment = None
                self._save_soon(holding)

    async def keep(self, record: InstanceRecord) -> None:
        """A deleted instance's data stays as it is, with a last snapshot."""
        holding = self.holding(record)
        await self._reported(holding, self.saver.save(holding, Occasion.PARK))

    async def purge(self, record: InstanceRecord) -> None:
        """The store's part is left to whoever watches the catalog, as the store may be down."""
        holding, catalog = self.holding(record), self.services.catalog
        gone = [keys.data(record.id), keys.kept(record.id)]
        # One that is still declared keeps its owner, or another box would claim it.
        if await catalog.get(keys.instance(record.app_id, record.id)) is None:
            gone.append(keys.owner(record.id))
        await cancel(holding.reminder)
        async with holding.ahead_of_chores(), holding.capturing, holding.transferring:
            holding.purged = True
            await asyncio.to_thread(files.remove_tree, holding.local.paths.root)
            await catalog.commit(puts={keys.purged(record.id): Record()}, deletes=gone)
            del self.holdings[record.id]
            self.services.meter.note_size(record, 0)

    def unsaved(self) -> list[str]:
        """The instances of which this box may have more than the store."""
        return [one.record.id for one in self.holdings.values() if one.may_be_unsaved()]

    async def save_all_anew(self) -> None:
        """The store has been emptied."""
        for holding in list(self.holdings.values()):
            await holding.update(stored=None, replica=None)
        self._doubt_all()
        self._go_round.ring()

    async def _save_what_is_owed(self) -> None:
        self._park_all_owed()
        if not self._resumed.is_set():
            await self._resumed.wait()
            self._park_all_owed()  # those at which catching up failed
        for _ in range(2):  # a snapshot that is found damaged on its way is taken again
            await self.services.tasks.join()
            for holding in [one for one in self.holdings.values() if one.lagging_since]:
                try:
                    await self.uploader.send(holding)
                except StoreDown:
                    raise
                except (CarlosError, OSError) as error:
                    holding.complain(f"its snapshot could not be uploaded: {error}")

    def _park_all_owed(self) -> None:
        for holding in self.holdings.values():
            if holding.reminder:  # its park may have been cancelled, or have failed
                self._park_soon(holding)

    def _doubt_all(self) -> None:
        self._resumed.clear()
        for holding in self.holdings.values():
            holding.in_doubt = True

    async def _finish_saving(self, holding: Holding, finding: Finding) -> None:
        if not await self.saver.is_saved(holding, finding):
            await self._reported(holding, self.saver.park(holding, Occasion.BEFORE_RELEASE))
            await self.custody.sound_copy(holding)  # in case that found damage

    async def _seal(self, holding: Holding) -> None:
        """Note the files as the app left them, so that a wake can trust them without a check."""
        data = holding.local.paths.data
        state = await in_thread(survey, data)
        if state.has_logs:
            state = await self.services.helpers.run(Lane.URGENT, settle, data, _QUICK_CHECKPOINT)
        known = await self._note_first_data(holding, state)
        lost = DATABASE_NAME in known.databases and not state.has_database
        if not (lost or holding.problem):
            holding.sealed = state.fingerprint

    async def _note_first_data(self, holding: Holding, state: Survey) -> Contents:
        """So that its loss shows even if no snapshot is ever finished."""
        label = await in_thread(holding.local.label)
        if label is None:
            return Contents()
        if state.has_database and DATABASE_NAME not in label.contents.databases:
            label = label.but(contents=Contents((*label.contents.databases, DATABASE_NAME), True))
            await in_thread(holding.local.write_label, label)
            await holding.note_contents(label.contents)
        return label.contents

    def _save_soon(self, holding: Holding) -> None:
        self._note_unsaved(holding)
        self._park_soon(holding)

    def _park_soon(self, holding: Holding) -> None:
        self.services.tasks.spawn(self._park(holding), f"parking {holding.record.host}")

    async def _park(self, holding: Holding) -> None:
        async def park() -> None:
            changes = holding.changes
            try:
                await self.saver.park(holding, Occasion.PARK)
                holding.problem = None
            except Damaged as error:
                holding.complain(f"{error}; the next wake restores the newest good snapshot")
            except (CarlosError, OSError) as error:
                holding.complain(f"its data could not be saved: {error}")
                self._note_unsaved(holding)
                return
            holding.in_doubt = False
            if holding.reminder and holding.changes == changes:
                holding.reminder.cancel()
                holding.reminder = None
            for listener in self.listeners:
                listener()

        with suppress(NotFound):  # purged meanwhile
            await holding.unless_woken(park)

    def _note_unsaved(self, holding: Holding) -> None:
        holding.changes += 1
        if holding.reminder is None:
            name = f"saving {holding.record.host}"
            holding.reminder = self._loops.spawn(self._remind(holding), name)

    async def _remind(self, holding: Holding) -> None:
        """Runs from a change until a park succeeds, so cancelled parks cannot put a save off."""
        clock = self.services.clock
        due = clock.monotonic() + UNSAVED_AT_MOST
        while True:
            await asyncio.sleep(due - clock.monotonic())
            if holding.purged:
                return
            due = clock.monotonic() + UNSAVED_AT_MOST
            if not holding.migrating:
                await self._reported(holding, self.saver.save(holding, Occasion.ONLINE))
            if not holding.running:
                self._park_soon(holding)

    async def _resume(self) -> None:
        """Take up whatever the last box left unfinished."""
        holdings, run = list(self.holdings.values()), self.services.helpers.run
        unfinished = []
        for batch in (holdings[at : at + _BATCH] for at in range(0, len(holdings), _BATCH)):
            copies = [(one.record.app_id, one.record.id, one.status.stored) for one in batch]
            sizes = await run(Lane.BACKGROUND, sizes_if_saved, self.services.layout, copies)
            for holding, size in zip(batch, sizes, strict=True):
                if size is None:
                    unfinished.append(holding)
                else:
                    holding.size = holding.size if holding.status.dropped else holding.size or size
                    holding.in_doubt = False
        for holding in unfinished:
            for snapshot in (await in_thread(holding.series.waiting))[:1]:
                await self._reported(holding, self.uploader.enqueue(holding, snapshot))
        # Those with no copy here are quickly done, and must not wait behind a long park.
        for holding in sorted(unfinished, key=lambda one: not one.status.dropped):
            await self._park(holding)
        self._resumed.set()
        for listener in self.listeners:
            listener()

    async def _reported(self, holding: Holding, work: Awaitable[object]) -> None:
        try:
            await work
        except (CarlosError, OSError) as error:
            holding.complain(f"its data could not be saved: {error}")
