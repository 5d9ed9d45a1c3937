"""The daily proof that an instance's data can be had back, and that its local copy is whole."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import NoReturn

from carlos.core.durations import DAY, HOUR
from carlos.core.errors import CarlosError
from carlos.core.records import Drill
from carlos.core.snapshots import Snapshot
from carlos.journal import EventKind
from carlos.snapshots import Damaged, Difference, compare, mend_manifest, rehearse, thin
from carlos.storage import ROTTED, Holding, Storage
from carlos.system.helpers import Lane
from carlos.system.tasks import in_thread

log = logging.getLogger(__name__)


class Drills:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._services = storage.services

    async def run(self) -> NoReturn:
        while True:
            for holding in list(self._storage.holdings.values()):
                due = holding.status.drill_due
                if due and due <= self._services.clock.utc() and not holding.purged:
                    await self._daily(holding)
            await asyncio.sleep(HOUR)

    async def drill(self, holding: Holding, lane: Lane, *, everything: bool = False) -> Drill:
        """Mends what it can. Raises StoreDown, which says nothing about the data."""
        with suppress(Damaged):  # that snapshot is being taken again
            await self._storage.uploader.send(holding)
        with self._services.workspace() as work:
            async with holding.transferring:
                run, series, stored = self._services.helpers.run, holding.series, holding.stored
                newest, fault, older_faults = await run(
                    lane, rehearse, series, stored, work / "data", everything
                )
                basis = holding.local.paths.basis
                if fault and stored:
                    mended = await run(lane, mend_manifest, series, stored, basis)
                    fault += "; its manifest was uploaded again" if mended else ""
        local = await holding.unless_woken(
            partial(self._check_copy, holding, lane, newest, restorable=not fault)
        )
        if fault and not (local or holding.status.dropped):
            fault += await self._repair(holding)

        now = self._services.clock.utc()
        problems = [*([fault] if fault else []), *older_faults, *(local or [])]
        number = newest.number if newest else None
        report = Drill(at=now, snapshot=number, checked_copy=local is not None, problems=problems)
        await holding.update(drill=report, drill_due=now + DAY)
        kind = EventKind.TROUBLE if problems else EventKind.DATA
        outcome = "; ".join(problems) or (f"{newest} restores" if newest else "no snapshot yet")
        self._services.journal.record(holding.record, kind, message=f"drill: {outcome}")
        return report

    async def _daily(self, holding: Holding) -> None:
        try:
            await self.drill(holding, Lane.BACKGROUND)
            async with holding.transferring:
                await self._services.helpers.run(
                    Lane.TRANSFER, thin, holding.series, holding.status.epoch
                )
        except (CarlosError, OSError) as error:
            log.warning("%s: the drill is put off for an hour: %s", holding.record.host, error)
        except Exception:
            log.exception("%s: the drill failed", holding.record.host)

    async def _check_copy(
        self, holding: Holding, lane: Lane, newest: Snapshot | None, *, restorable: bool
    ) -> list[str] | None:
        """A sleeper's problems; None if it has no copy here."""
        before = await in_thread(holding.local.look)
        label, differences = before.label, []
        if label and newest and label.snapshot == newest.name and not before.was_awake:
            paths = holding.local.paths
            if before.survey.has_files or not holding.status.dropped:
                run = self._services.helpers.run
                differences = await run(lane, compare, paths.data, paths.basis, newest)
            untouched = label.fingerprint == before.survey.fingerprint
            if rotten := [one.path for one in differences if untouched or one.silent]:
                if not restorable:
                    return [f"{rotten[0]} {ROTTED}"]
                await in_thread(holding.local.condemn, label, rotten[0])

        finding = await self._storage.custody.inspect(holding, lane)
        if finding.fault:
            return [f"{finding.fault}; the next wake restores the newest good snapshot"]
        return None if finding.dropped else [_changed(one, newest) for one in differences[:5]]

    async def _repair(self, holding: Holding) -> str:
        try:
            snapshot = await self._storage.saver.repair(holding)
        except Damaged as error:
            return f", and {error}"
        return f"; the local copy was saved afresh as {snapshot}"


def _changed(difference: Difference, snapshot: Snapshot | None) -> str:
    return f"{difference.path} no longer matches {snapshot}, though the app has not run since"
