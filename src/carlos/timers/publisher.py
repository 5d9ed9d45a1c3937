"""Writes timers' status to the catalog. In a fleet, that of routine fires can wait a minute."""

from collections.abc import Mapping
from math import inf

from carlos.catalog import Catalog, commit_all, keys
from carlos.core.timers import Timer, TimerKey
from carlos.system.clock import Clock


class Publisher:
    def __init__(self, catalog: Catalog, clock: Clock, least_gap: float) -> None:
        self._catalog = catalog
        self._clock = clock
        self._least_gap = least_gap
        self._fired_at: dict[str, float] = {}  # when each instance's fires were last written
        self.behind: set[str] = set()

    async def publish(self, statuses: Mapping[TimerKey, Timer | None]) -> None:
        await commit_all(self._catalog, {keys.timer_status(k): t for k, t in statuses.items()})

    def puts_off(self, instance_id: str) -> bool:
        """Asked for each routine fire."""
        if not self._least_gap:
            return False
        if instance_id in self.behind or self.wait_for(instance_id) > 0:
            self.behind.add(instance_id)
            return True
        self.note_written(instance_id)
        return False

    def wait_for(self, instance_id: str) -> float:
        return self._fired_at.get(instance_id, -inf) + self._least_gap - self._clock.monotonic()

    def note_written(self, instance_id: str) -> None:
        self._fired_at[instance_id] = self._clock.monotonic()
        self.behind.discard(instance_id)

    def forget(self, instance_id: str) -> None:
        self._fired_at.pop(instance_id, None)
        self.behind.discard(instance_id)
