"""The fleet's boxes and each instance's owner, in memory and a moment behind etcd."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from carlos.base.tasks import Signal
from carlos.db.catalog import keys
from carlos.db.catalog.interface import Catalog, Change, Stored, follow
from carlos.model.fleet import BoxRecord, Owner, Presence, SavedMeter, last_box
from carlos.model.times import format_duration

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Peer:
    """A box that is present, for the length of one lease."""

    name: str
    presence: Stored[Presence]
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class FleetView:
    def __init__(self, catalog: Catalog, me: BoxRecord) -> None:
        self._catalog = catalog
        self._me = me
        self.boxes: dict[str, BoxRecord] = {}
        self.present: dict[str, Peer] = {}
        self.owners: dict[str, Stored[Owner]] = {}
        self.saved_meters: dict[str, SavedMeter] = {}  # by disk
        self.changed = Signal()
        self.listeners: list[Callable[[], None]] = [self.changed.send]
        self.loaded = asyncio.Event()

    @property
    def others(self) -> list[Peer]:
        return [peer for name, peer in self.present.items() if name != self._me.name]

    @property
    def takers(self) -> list[BoxRecord]:
        """The boxes that an instance can go to."""
        present = filter(None, map(self.boxes.get, self.present))
        return [box for box in present if not box.draining]

    def owner_of(self, instance_id: str) -> Peer | None:
        if (stored := self.owners.get(instance_id)) is None or stored.record.released:
            return None
        peer = self.present.get(stored.record.box)
        return peer if peer and peer.presence.record.disk == stored.record.disk else None

    def owner_record(self, instance_id: str) -> Owner | None:
        stored = self.owners.get(instance_id)
        return stored.record if stored else None

    def waits_for(self, instance_id: str) -> BoxRecord | None:
        """The stopped box that has data of this instance which the store lacks."""
        box = last_box(self.owner_record(instance_id), self.boxes)
        return box if box and instance_id in box.unsaved else None

    def shares(self, instance_ids: Iterable[str]) -> Counter[str]:
        """How many of these instances each box owns."""
        return Counter(peer.name for peer in map(self.owner_of, instance_ids) if peer)

    async def run(self) -> None:
        async for changes in follow(self._catalog, keys.FLEET):
            for change in changes:
                self._apply(change)
            self.loaded.set()
            for listener in self.listeners:
                listener()

    def _apply(self, change: Change) -> None:
        kind, _, name = change.key.rpartition("/")
        kind, value = f"{kind}/", change.value
        if kind == keys.owner():
            self.owners.pop(name, None)
            if value:
                self.owners[name] = Stored.of(change, Owner)
        elif kind == keys.presence():
            if peer := self.present.pop(name, None):
                log.info("box %s has left the fleet", name)
                peer.gone.set()
            if value:
                self.present[name] = Peer(name, Stored.of(change, Presence))
        elif kind == keys.box_record():
            self.boxes.pop(name, None)
            if value:
                self.boxes[name] = BoxRecord.model_validate_json(value)
                self._compare_windows(self.boxes[name])
        elif kind == keys.saved_meter() and value:
            self.saved_meters[name] = SavedMeter.model_validate_json(value)

    def _compare_windows(self, other: BoxRecord) -> None:
        if other.window != self._me.window and not other.stopped:
            theirs, ours = format_duration(other.window), format_duration(self._me.window)
            log.warning("box %s has a %s window, and this one %s", other.name, theirs, ours)
