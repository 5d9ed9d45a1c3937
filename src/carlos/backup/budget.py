"""Keeps local copies within `--disk-budget`, by dropping those that have slept longest."""

import logging
from dataclasses import replace
from functools import partial
from typing import NoReturn

from carlos.core.durations import MINUTE
from carlos.core.errors import CarlosError
from carlos.journal import EventKind
from carlos.snapshots import Damaged, verify
from carlos.storage import Holding, Storage
from carlos.system.helpers import Lane
from carlos.system.tasks import Bell, finishing, in_thread, repeat

log = logging.getLogger(__name__)


class Budget:
    def __init__(self, storage: Storage, most_bytes: int) -> None:
        self._storage = storage
        self._services = storage.services
        self._most_bytes = most_bytes
        self._bell = Bell()
        storage.listeners.append(self._bell.ring)

    async def run(self) -> NoReturn:
        await repeat(self._enforce, self._bell, "the disk budget")

    async def _enforce(self) -> float:
        holdings = list(self._storage.holdings.values())
        excess = sum(holding.size for holding in holdings) - self._most_bytes
        if excess > 0:
            sleepers = [h for h in holdings if h.size and h.stored and not (h.running or h.problem)]
            for holding in await in_thread(sorted, sleepers, key=lambda h: h.local.parked_at()):
                excess -= await self._try_to_drop(holding)
                if excess <= 0:
                    break
        return 5 * MINUTE

    async def _try_to_drop(self, holding: Holding) -> int:
        try:
            try:
                return await holding.unless_woken(partial(self._drop, holding)) or 0
            except Damaged as error:
                holding.complain(f"{error}, so its local copy is being saved afresh")
                await self._storage.saver.repair(holding)
        except (CarlosError, OSError) as error:
            log.warning("%s: its local copy stays: %s", holding.record.host, error)
        return 0

    async def _drop(self, holding: Holding) -> int:
        """Returns the bytes freed."""
        async with holding.capturing, holding.transferring:
            stored = holding.stored
            if stored is None or not await self._is_all_in_store(holding):
                return 0
            in_store = replace(holding.series, outbox=None)
            await self._services.helpers.run(Lane.BACKGROUND, verify, in_store, stored)
            if not await self._is_all_in_store(holding):
                return 0
            freed = holding.size
            await finishing(self._remove_copy(holding))
        message = f"dropped the local copy for the disk budget; {stored} is verified in the store"
        self._services.journal.record(holding.record, EventKind.DATA, message=message)
        return freed

    async def _is_all_in_store(self, holding: Holding) -> bool:
        return (await in_thread(holding.local.look)).is_all_in(holding.status.stored)

    async def _remove_copy(self, holding: Holding) -> None:
        await holding.update(dropped=True)
        with self._services.workspace() as trash:
            await in_thread(holding.local.drop, trash)
        holding.size = 0
