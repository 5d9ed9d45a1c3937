"""Decides which instances this box takes, and which it gives away."""

import asyncio
import logging
from dataclasses import dataclass, field
from itertools import islice
from typing import NoReturn

from carlos.base.tasks import Tasks, Wakeup, in_thread, repeat
from carlos.db.catalog.declarations import Declarations
from carlos.db.journal.journal import EventKind
from carlos.engine.fleet.claims import CLAIMED_AT_ONCE, Claims
from carlos.engine.fleet.membership import Fleet
from carlos.engine.instance import Instance
from carlos.engine.instances import Instances
from carlos.model.errors import CarlosError, Closed
from carlos.model.fleet import LEASE, may_be_taken, place, surplus
from carlos.model.instance.messages import Leave, Save
from carlos.model.snapshots import Occasion

log = logging.getLogger(__name__)

_SAVED_AT_ONCE = 8
_RETRY_AFTER = 2
_STUCK_AFTER = 3
_SETTLED_AFTER = 20  # seconds for which the same boxes have been taking instances


@dataclass
class Mover:
    fleet: Fleet
    mirror: Declarations
    claims: Claims
    instances: Instances
    wakeup: Wakeup = field(default_factory=Wakeup)
    _leaving: set[str] = field(default_factory=set)
    _handovers: Tasks = field(default_factory=Tasks)
    _save_slots: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_SAVED_AT_ONCE)
    )
    _joined_at: float = 0
    _takers: set[str] = field(default_factory=set)
    _takers_since: float = 0
    _orphans_seen: int = 0
    _orphans_since: float = 0
    _steps_in: bool = False

    async def run(self) -> NoReturn:
        await self.claims.reconciler.caught_up.wait()
        self._joined_at = self.instances.monotonic()
        try:
            await repeat(self._step, self.wakeup, "placing instances")
        finally:
            await self._handovers.cancel()

    async def _step(self) -> float | None:
        fleet, now = self.fleet, self.instances.monotonic()
        if fleet.view.boxes[fleet.me.name].draining:
            self._give_away(self._own(), only_if_asleep=False)
            return None
        grace = self._joined_at + LEASE - now
        orphans = self._orphans(spares_lost=grace > 0)
        if batch := self._to_claim(orphans, now):
            return 0 if await self.claims.take(batch) else 0.1
        pauses = [self._even_out(now), grace > 0 and grace, bool(orphans) and 1]
        return min(filter(None, pauses), default=None)

    def _orphans(self, *, spares_lost: bool) -> list[str]:
        view = self.fleet.view
        return [
            id
            for id in self.mirror.instances
            if not view.owner_of(id)
            and may_be_taken(id, view.owner_record(id), view.boxes, spares_lost=spares_lost)
        ]

    def _to_claim(self, orphans: list[str], now: float) -> list[str]:
        """The instances to claim next: this box's part of the placement, or any if others stall."""
        view, me = self.fleet.view, self.fleet.me
        if len(orphans) != self._orphans_seen:
            self._orphans_seen, self._orphans_since = len(orphans), now
        self._steps_in = bool(orphans) and (
            self._steps_in or now - self._orphans_since > _STUCK_AFTER
        )
        plan = place(orphans, view.takers, view.shares(self.mirror.instances)) if orphans else ()
        own = (id for id, box in plan if self._steps_in or box == me.name)
        # The view can show an instance as released before its handover here has finished.
        still_here = self.instances.owned.keys() | self._leaving
        return list(islice((id for id in own if id not in still_here), CLAIMED_AT_ONCE))

    def _even_out(self, now: float) -> float | None:
        """Gives away sleepers beyond this box's share. Returns when to look again."""
        takers = self.fleet.view.takers
        if (names := {box.name for box in takers}) != self._takers:
            self._takers, self._takers_since = names, now
        if (wait := self._takers_since + _SETTLED_AFTER - now) > 0:
            return wait
        own = self._own()
        too_many = surplus(self.fleet.me, len(own), takers, len(self.mirror.instances))
        if too_many and not (self._leaving or self.instances.store_health.outage):
            at_rest = (one for one in own if one.state.is_down and one.state.is_safe)
            chosen = list(islice(at_rest, min(too_many, _SAVED_AT_ONCE)))
            self._give_away(chosen, only_if_asleep=True)
        return _SETTLED_AFTER if too_many else None

    def _own(self) -> list[Instance]:
        living = self.instances.living.items()
        return [one for id, one in living if id not in self._leaving and self.mirror.is_living(id)]

    def _give_away(self, instances: list[Instance], *, only_if_asleep: bool) -> None:
        for instance in instances:
            self._leaving.add(instance.record.id)
            handover = self._try_to_hand_over(instance, Leave(only_if_asleep))
            self._handovers.spawn(handover, f"handing {instance.record.host} over")

    async def _try_to_hand_over(self, instance: Instance, leave: Leave) -> None:
        try:
            await self._hand_over(instance, leave)
        except CarlosError as error:
            problem = f"it cannot leave this box yet: {error}"
            if problem != instance.cannot_leave and not isinstance(error, Closed):
                instance.cannot_leave = problem
                instance.log(EventKind.TROUBLE, message=problem)
            await self.claims.reconciler.take_up([instance.record.id])
            await asyncio.sleep(_RETRY_AFTER)
        finally:
            self._leaving.discard(instance.record.id)
            self.wakeup.set()

    async def _hand_over(self, instance: Instance, leave: Leave) -> None:
        """Save an instance and release it.

        Visitors wait only from its stop until another box has claimed it.
        """
        async with self._save_slots:  # most of the upload, while it still serves
            snapshot = await instance.ask(Save(Occasion.PARK, reads_back=True))
            if snapshot and self.instances.effects.has_older_taker:
                manifest = await in_thread(instance.data.series.manifest, snapshot)
                if manifest.is_packed:
                    raise CarlosError("a box of the fleet is too old to read its snapshot")
        if not any(box.name != self.fleet.me.name for box in self.fleet.view.takers):
            raise CarlosError("no other box could take it")
        if await instance.ask(leave):
            await self.claims.reconciler.let_go(instance.record.id)
            await self.claims.timers.expect(instance.record.id, next_due=0)
            log.info("%s: handed over", instance.record.host)
