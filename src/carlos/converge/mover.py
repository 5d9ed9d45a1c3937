"""Decides which instances this box takes, and which it gives away."""

from dataclasses import dataclass, field
from itertools import islice
from typing import NoReturn

from carlos.catalog import Mirror
from carlos.converge.claims import CLAIMED_AT_ONCE, Claims
from carlos.converge.handovers import HANDED_OVER_AT_ONCE, Handovers
from carlos.core.fleet import LEASE, place, surplus
from carlos.fleet import Fleet
from carlos.system.clock import Clock
from carlos.system.tasks import Bell, repeat

_STUCK_AFTER = 3
_SETTLED_AFTER = 20  # seconds for which the same boxes have been taking instances


@dataclass
class Mover:
    fleet: Fleet
    mirror: Mirror
    claims: Claims
    handovers: Handovers
    clock: Clock
    bell: Bell = field(default_factory=Bell)
    _joined_at: float = 0
    _takers: set[str] = field(default_factory=set)
    _takers_since: float = 0
    _orphans_seen: int = 0
    _orphans_since: float = 0
    _steps_in: bool = False

    async def run(self) -> NoReturn:
        await self.claims.converger.caught_up.wait()
        self._joined_at = self.clock.monotonic()
        try:
            await repeat(self._step, self.bell, "placing instances")
        finally:
            await self.handovers.tasks.cancel()

    async def _step(self) -> float | None:
        fleet, now = self.fleet, self.clock.monotonic()
        if fleet.roster.members[fleet.me.name].draining:
            self._give_away(self._own())
            return None
        # After an outage the others are coming back too, each with newer data than the store has.
        grace = self._joined_at + LEASE - now
        orphans = self._orphans(sparing_the_lost=grace > 0)
        if batch := self._to_claim(orphans, now):
            return 0 if await self.claims.take(batch) else 0.1
        pauses = [self._even_out(now), grace > 0 and grace, bool(orphans) and 1]
        return min(filter(None, pauses), default=None)

    def _orphans(self, *, sparing_the_lost: bool) -> list[str]:
        roster = self.fleet.roster

        def is_free(instance_id: str) -> bool:
            box = roster.last_box_of(instance_id)
            return not (
                roster.waits_for(instance_id) or (sparing_the_lost and box and not box.stopped)
            )

        return [id for id in self.mirror.instances if not roster.owner_of(id) and is_free(id)]

    def _to_claim(self, orphans: list[str], now: float) -> list[str]:
        """Its own part of the plan or, if the others do not get on with theirs, any."""
        roster, me = self.fleet.roster, self.fleet.me
        if len(orphans) != self._orphans_seen:
            self._orphans_seen, self._orphans_since = len(orphans), now
        self._steps_in = bool(orphans) and (
            self._steps_in or now - self._orphans_since > _STUCK_AFTER
        )
        plan = (
            place(orphans, roster.takers, roster.shares(self.mirror.instances)) if orphans else ()
        )
        own = (id for id, box in plan if self._steps_in or box == me.name)
        # The roster can show a release before the handover that made it has heard so.
        still_here = self.fleet.held | self.handovers.under_way
        return list(islice((id for id in own if id not in still_here), CLAIMED_AT_ONCE))

    def _even_out(self, now: float) -> float | None:
        """Gives away sleepers beyond this box's share. Returns when to look again."""
        takers = self.fleet.roster.takers
        if (names := {box.name for box in takers}) != self._takers:
            self._takers, self._takers_since = names, now
        if (wait := self._takers_since + _SETTLED_AFTER - now) > 0:
            return wait
        own = self._own()
        too_many = surplus(self.fleet.me, len(own), takers, len(self.mirror.instances))
        if too_many and not self.handovers.under_way:
            at_rest = filter(self.handovers.is_at_rest, own)
            self._give_away(list(islice(at_rest, min(too_many, HANDED_OVER_AT_ONCE))))
        return _SETTLED_AFTER if too_many else None

    def _own(self) -> list[str]:
        return list(filter(self.mirror.is_living, self.fleet.held - self.handovers.under_way))

    def _give_away(self, instance_ids: list[str]) -> None:
        for instance_id in instance_ids:
            self.handovers.begin(self.mirror.instances[instance_id], self.bell.ring)
