"""An instance's data as it comes to this box from another, and as it leaves."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from carlos.core.errors import CarlosError
from carlos.core.records import DataStatus, InstanceRecord
from carlos.core.snapshots import Occasion
from carlos.core.times import format_time
from carlos.journal import EventKind
from carlos.snapshots import Damaged, verify
from carlos.storage.custody import Custody
from carlos.storage.holding import Holding, Services
from carlos.storage.local import LocalCopy
from carlos.storage.saver import Saver
from carlos.storage.uploader import Uploader
from carlos.system import files
from carlos.system.helpers import Lane
from carlos.system.tasks import cancel, in_thread


class Moves:
    def __init__(
        self,
        services: Services,
        holdings: dict[str, Holding],
        custody: Custody,
        saver: Saver,
        uploader: Uploader,
    ) -> None:
        self._services = services
        self._holdings = holdings
        self._custody = custody
        self._saver = saver
        self._uploader = uploader

    async def set_aside(self, record: InstanceRecord) -> None:
        """What this box still has of an instance that has been elsewhere is never used."""
        local = LocalCopy(self._services.layout.instance(record.app_id, record.id))
        name = f"{format_time(self._services.clock.utc()).replace(':', '')}-{files.new_id()[:4]}"
        if local.paths.root.exists() and await in_thread(local.disown, name):
            message = f"this box's old copy is in {local.paths.set_aside / name}"
            self._services.journal.record(record, EventKind.DATA, message=message)

    def adopt(self, record: InstanceRecord, status: DataStatus) -> None:
        holding = self._holdings[record.id] = Holding(self._services, record, status)
        holding.report_size()
        if status.replica:  # it was awake, and no snapshot holds its latest writes yet
            self._services.tasks.spawn(self._try_to_secure(holding), f"fetching {record.host}")

    async def save(self, record: InstanceRecord, *, read_back: bool) -> None:
        """Return once the store has all that is sound."""
        holding = self._holdings[record.id]
        with suppress(Damaged):
            await self._saver.save(holding, Occasion.ONLINE if holding.running else Occasion.PARK)
        await self._uploader.send(holding)
        if read_back and (stored := holding.stored):  # the local copy is about to go
            try:
                async with holding.transferring:
                    await self._services.helpers.run(Lane.TRANSFER, verify, holding.series, stored)
            except Damaged:
                with suppress(Damaged):
                    await self._saver.repair(holding)

    async def give_up(self, record: InstanceRecord, release: Callable[[], Awaitable[None]]) -> None:
        """The local copy goes only if the store has it all. Nothing raises after `release`."""
        holding = self._holdings[record.id]
        await cancel(holding.reminder)
        holding.reminder = None
        async with holding.ahead_of_chores(), holding.capturing, holding.transferring:
            look = await in_thread(holding.local.look)
            await release()
            holding.purged = True
            del self._holdings[record.id]
            self._services.meter.note_size(record, 0)
            if look.is_all_in(holding.status.stored) or not look.survey.has_files:
                with suppress(OSError):
                    await in_thread(holding.local.disown, None)

    async def secure(self, holding: Holding) -> None:
        """Bring into a snapshot any writes that are in a replica alone."""
        if holding.status.unsearched or (holding.status.dropped and holding.status.replica):
            await holding.unless_woken(partial(self._fetch_and_park, holding))

    async def _try_to_secure(self, holding: Holding) -> None:
        with suppress(CarlosError, OSError):  # a wake tries again, and says what is wrong
            await self.secure(holding)

    async def _fetch_and_park(self, holding: Holding) -> None:
        await self._custody.search_for_replica(holding)
        if holding.status.replica:
            await self._custody.sound_copy(holding)
            await self._saver.park(holding, Occasion.PARK)
