"""Giving instances away, with nothing lost."""

import asyncio
import logging
from collections.abc import Callable

from carlos.activator import Activator, Standings
from carlos.catalog import keys, load
from carlos.converge.converger import Converger
from carlos.core.errors import CarlosError
from carlos.core.fleet import Owner
from carlos.core.records import InstanceRecord
from carlos.fleet import Fleet
from carlos.storage import Storage
from carlos.system.tasks import Tasks
from carlos.timers import Timers

log = logging.getLogger(__name__)

HANDED_OVER_AT_ONCE = 8
_RETRY_AFTER = 2


class Handovers:
    def __init__(
        self,
        fleet: Fleet,
        converger: Converger,
        activator: Activator,
        standings: Standings,
        timers: Timers,
        storage: Storage,
    ) -> None:
        self._fleet = fleet
        self._converger = converger
        self._activator = activator
        self._standings = standings
        self._timers = timers
        self._storage = storage
        self._turns = asyncio.Semaphore(HANDED_OVER_AT_ONCE)
        self.under_way: set[str] = set()
        self.tasks = Tasks()

    def begin(self, record: InstanceRecord, when_ended: Callable[[], None]) -> None:
        self.under_way.add(record.id)
        task = self.tasks.spawn(self._give_away(record), f"handing {record.host} over")
        task.add_done_callback(lambda _: when_ended())

    def is_at_rest(self, instance_id: str) -> bool:
        instance = self._activator.instances.get(instance_id)
        if instance is None or self._storage.uploader.outage:
            return False
        holding = self._storage.holding(instance.record)
        return instance.is_down and not (
            holding.problem or holding.reminder or holding.lagging_since
        )

    async def _give_away(self, record: InstanceRecord) -> None:
        try:
            await self._activator.until_no_tick(record.id)  # without taking a turn from others
            async with self._turns:
                if self._converger.mirror.is_living(record.id):
                    await self._hand_over(record)
        except (CarlosError, OSError) as error:
            if holding := self._storage.holdings.get(record.id):
                holding.complain(f"it cannot leave this box yet: {error}")
            await asyncio.sleep(_RETRY_AFTER)
        finally:
            self.under_way.discard(record.id)

    async def _hand_over(self, record: InstanceRecord) -> None:
        """Visitors are held from the release of the instance until another box has claimed it."""
        fleet, moves = self._fleet, self._storage.moves
        await moves.save(record, read_back=True)  # most of the upload, while it still serves
        if not any(box.name != fleet.me.name for box in fleet.roster.takers):
            raise CarlosError("no other box could take it")
        if (owner := await load(fleet.catalog, keys.owner(record.id), Owner)) is None:
            return  # it has been deleted

        async def release() -> None:
            # A changed record is a release too: it applied unanswered, and has been claimed.
            await fleet.commit_surely(owner.unchanged, {owner.key: owner.record.but(released=True)})

        await self._converger.let_go(record.id)
        try:
            await self._activator.release(record.id)
            await moves.save(record, read_back=False)
            await self._timers.publish_all(record.id)
            await moves.give_up(record, release)
        except (CarlosError, OSError):
            await self._converger.take_up([record.id])
            raise
        await self._timers.expect(record.id, next_due=0)
        self._standings.forget(record.id)
        log.info("%s: handed over", record.host)
