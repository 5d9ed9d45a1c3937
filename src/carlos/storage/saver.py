"""Taking snapshots: of a sleeper's copy, which parks it, and of one that is in use."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from carlos.core.errors import Conflict
from carlos.core.snapshots import ROUTINE, Occasion, Snapshot
from carlos.snapshots import Capture, Damaged, Order, capture
from carlos.storage.custody import Custody, Finding
from carlos.storage.holding import Holding, Services
from carlos.storage.local import Label
from carlos.storage.uploader import Uploader
from carlos.system.helpers import Lane
from carlos.system.tasks import finishing, in_thread

Saved = tuple[Snapshot | None]  # None inside: there has never been anything to save


class Saver:
    def __init__(
        self,
        services: Services,
        custody: Custody,
        uploader: Uploader,
        note_unsaved: Callable[[Holding], None],
    ) -> None:
        self._services = services
        self._custody = custody
        self._uploader = uploader
        self._note_unsaved = note_unsaved

    async def save(self, holding: Holding, occasion: Occasion) -> Snapshot | None:
        """Whatever the instance is doing, and whatever it does meanwhile. Raises Damaged."""
        while not holding.running:
            if saved := await holding.unless_woken(partial(self.park, holding, occasion)):
                return saved[0]
        async with holding.capturing:
            if holding.migrating:
                raise Conflict("a migration is under way", "try again when it has ended")
            label = await holding.read_label()
            if not (holding.status.holds_data or await self._has_files(holding)):
                return None
            return await self._capture(holding, label, occasion, at_rest=None)

    async def repair(self, holding: Holding) -> Snapshot | None:
        """Save and upload all of it, building on nothing that the store has."""
        async with holding.capturing:  # a capture under way would put its trust back
            self._note_unsaved(holding)
            await in_thread(holding.local.distrust_store)
        snapshot = await self.save(holding, Occasion.REPAIR)
        await self._uploader.send(holding)
        return snapshot

    async def park(self, holding: Holding, occasion: Occasion) -> Saved:
        """The caller holds the gate. Raises Damaged."""
        async with holding.capturing:
            snapshot = await self._park(holding, occasion)
        holding.left_unshipped, holding.in_doubt = None, False
        return (snapshot,)

    async def is_saved(self, holding: Holding, finding: Finding) -> bool:
        label = finding.label
        if label.fingerprint != finding.look.survey.fingerprint or not label.snapshot:
            return False
        waiting = await in_thread(holding.series.waiting)
        return label.snapshot == (waiting[0].name if waiting else holding.status.stored)

    async def _park(self, holding: Holding, occasion: Occasion) -> Snapshot | None:
        finding = await self._custody.inspect(holding, _lane(occasion))
        if finding.fault:
            raise Damaged(finding.fault)
        if finding.dropped:
            return holding.stored
        label, state = finding.label, finding.look.survey
        nothing = not (state.has_files or holding.status.holds_data)
        if nothing or (occasion in ROUTINE and await self.is_saved(holding, finding)):
            if finding.look.was_awake:
                await in_thread(holding.local.mark_parked, label)
            return None if nothing else Snapshot.named(label.snapshot)
        return await self._capture(holding, label, occasion, state.fingerprint)

    async def _has_files(self, holding: Holding) -> bool:
        return (await in_thread(holding.local.look)).survey.has_files

    async def _capture(
        self, holding: Holding, label: Label, occasion: Occasion, at_rest: str | None
    ) -> Snapshot:
        number = await holding.last_number() + 1
        if holding.version:
            label = label.but(about=label.about | {"version": holding.version})
        order = Order(
            root=holding.local.paths.data,
            snapshot=Snapshot(label.epoch, number, int(self._services.clock.utc()), occasion),
            series=holding.series,
            stored=holding.stored,
            basis=holding.local.paths.basis,
            known=label.contents,
            about=label.about | {"host": holding.record.host},
            at_rest=at_rest,
        )
        with self._services.workspace() as work:
            holding.being_taken, out = number, work / "out"
            try:
                taken = await self._services.helpers.run(_lane(occasion), capture, order, out)
                await finishing(self._publish(holding, taken, out, label, at_rest))
            except Damaged:
                holding.sealed = None  # the next wake must not take this copy on trust
                raise
            finally:
                holding.being_taken = 0
        return taken.snapshot

    async def _publish(
        self, holding: Holding, taken: Capture, out: Path, label: Label, at_rest: str | None
    ) -> None:
        local, snapshot = holding.local, taken.snapshot
        await holding.note_contents(taken.contents)
        if taken.is_new:
            if holding.shipment:  # first, as a crash would leave the higher number to decide
                await holding.shipment.overtake(snapshot.number)
            await in_thread(local.enqueue, out, snapshot)
            await self._uploader.enqueue(holding, snapshot)
        label = label.but(contents=taken.contents, fingerprint=at_rest, rot=None)
        if at_rest:
            await in_thread(local.mark_parked, label.but(snapshot=snapshot.name))
        else:
            await in_thread(local.write_label, label.but(snapshot=None))
        holding.problem = None


def _lane(occasion: Occasion) -> Lane:
    return Lane.BACKGROUND if occasion in (*ROUTINE, Occasion.REPAIR) else Lane.URGENT
