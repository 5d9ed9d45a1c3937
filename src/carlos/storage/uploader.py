"""Carries snapshots from the instances' outboxes to the store, for as long as that takes."""

import asyncio
import logging
from collections.abc import Callable
from typing import NoReturn

from carlos.blobs import StoreDown
from carlos.core.durations import DAY, back_off
from carlos.core.errors import CarlosError
from carlos.core.snapshots import Occasion, Snapshot
from carlos.journal import EventKind
from carlos.snapshots import THIN_EVERY, Damaged, thin, upload
from carlos.storage.holding import Holding, Services
from carlos.system.helpers import Lane
from carlos.system.tasks import finishing, in_thread

log = logging.getLogger(__name__)

CARRIERS = 4
_LONGEST_PAUSE = 15
_MISSED = (Occasion.BACKUP, Occasion.BEFORE_RELEASE, Occasion.BEFORE_MIGRATION)


class Uploader:
    def __init__(self, services: Services, save_again: Callable[[Holding], None]) -> None:
        self._services = services
        self._save_again = save_again
        self._queue: asyncio.Queue[Holding] = asyncio.Queue()
        self._queued: set[Holding] = set()
        self.outage: str | None = None
        self.barred: StoreDown | None = None  # for good: another box has the store
        self.listeners: list[Callable[[], None]] = []

    async def enqueue(self, holding: Holding, snapshot: Snapshot) -> None:
        holding.lagging_since = holding.lagging_since or holding.left_unshipped or snapshot.taken_at
        if not holding.transferring.locked():  # or whoever is reading the outbox tidies it after
            async with holding.transferring:
                await self._newest_alone(holding)
        self._put(holding)

    async def carry(self) -> NoReturn:
        """Each carrier backs off, so an outage costs the same however many instances wait."""
        failures = 0
        while True:
            holding = await self._queue.get()
            self._queued.discard(holding)
            try:
                await self.send(holding)
                failures = 0
            except Exception as error:
                if not isinstance(error, CarlosError | OSError):
                    log.exception("%s: an upload failed", holding.record.host)
                if not isinstance(error, StoreDown):
                    holding.complain(f"its snapshot could not be uploaded: {error}")
                self._put(holding)
                failures += 1
                await asyncio.sleep(back_off(failures, longest=_LONGEST_PAUSE))

    async def send(self, holding: Holding) -> None:
        """Return once all that was waiting is in the store."""
        if self.barred:
            raise self.barred.with_traceback(None)
        async with holding.transferring:
            while snapshot := await self._newest_alone(holding):
                await self._upload(holding, snapshot)
            holding.lagging_since = None
        for listener in self.listeners:
            listener()

    def note(self, outage: StoreDown | None) -> None:
        if outage and not self.outage:
            log.warning("%s; apps keep serving, and uploads will be retried", outage)
        elif self.outage and not outage:
            log.info("the store is back")
        self.outage = str(outage) if outage else None

    def _put(self, holding: Holding) -> None:
        if holding not in self._queued:
            self._queued.add(holding)
            self._queue.put_nowait(holding)

    async def _upload(self, holding: Holding, snapshot: Snapshot) -> None:
        run, series = self._services.helpers.run, holding.series
        source = holding.local.paths.outbox / snapshot.name
        try:
            await run(Lane.TRANSFER, upload, series, snapshot, source)
            await finishing(self._note_stored(holding, snapshot))
            if snapshot.number // THIN_EVERY > holding.thinned_at // THIN_EVERY:
                await run(Lane.TRANSFER, thin, series, holding.status.epoch)
                holding.thinned_at = snapshot.number
        except StoreDown as error:
            self.note(error)
            await self._newest_alone(holding)
            raise
        except Damaged:
            await finishing(self._take_again(holding, snapshot))
            raise
        self.note(None)

    async def _take_again(self, holding: Holding, snapshot: Snapshot) -> None:
        await in_thread(holding.local.distrust_store)
        await self._dequeue(holding, [snapshot])
        self._save_again(holding)

    async def _note_stored(self, holding: Holding, snapshot: Snapshot) -> None:
        await in_thread(holding.local.note_stored, snapshot)
        replica, shipment = holding.status.replica, holding.shipment
        is_outdated = replica and snapshot.number > replica.after
        is_outdated = is_outdated and not (shipment and await shipment.catch_up())
        is_outdated = is_outdated and holding.status.replica is replica
        await holding.update(
            **({"replica": None} if is_outdated else {}),
            stored=snapshot.name,
            number=max(snapshot.number, holding.status.number),
            drill_due=holding.status.drill_due or self._services.clock.utc() + DAY,
        )
        facts = {"number": snapshot.number, "occasion": snapshot.occasion, "size": snapshot.size}
        self._services.journal.record(holding.record, EventKind.SAVED, ago=0, **facts)
        await self._dequeue(holding, [snapshot])
        if self._services.shipping and (is_outdated or not holding.running):
            await holding.erase_unused_replicas()  # also one that a short wake left unfinished

    async def _newest_alone(self, holding: Holding) -> Snapshot | None:
        waiting = await in_thread(holding.series.waiting)
        for superseded in waiting[1:]:
            if superseded.occasion in _MISSED:
                text = f"{superseded} ({superseded.occasion}) gave way to a newer one"
                await holding.notify(f"{text} before the store could take it", waiting[0].taken_at)
        await self._dequeue(holding, waiting[1:])
        return waiting[0] if waiting else None

    async def _dequeue(self, holding: Holding, snapshots: list[Snapshot]) -> None:
        if snapshots:
            with self._services.workspace() as trash:
                await in_thread(holding.local.dequeue, snapshots, trash)
