"""An instance's data: its snapshots, backup, restore, pull, import and verify."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from carlos.blobs import StoreDown
from carlos.core.errors import CarlosError, Conflict, NotFound
from carlos.core.snapshots import Occasion, Snapshot
from carlos.core.times import format_time
from carlos.operations.context import Caller, Context, Listing, find_instance
from carlos.operations.errands import at_its_owner
from carlos.snapshots import (
    Damaged,
    Order,
    export_database,
    export_directory,
    holds_the_same,
    restore,
)
from carlos.storage import Holding, Replaced
from carlos.system.helpers import Lane
from carlos.system.layout import DATABASE_NAME
from carlos.system.tasks import in_thread

_EARLIER_SHOWN = 5


class SnapshotRow(BaseModel):
    id: int
    epoch: int
    taken_at: str
    occasion: str
    size: int
    uploaded: bool


class RestoreSettings(BaseModel, extra="forbid"):
    snapshot: int | None = None  # the newest by default


class Replacement(BaseModel):
    restored: SnapshotRow | None
    undo: SnapshotRow | None
    set_aside: bool
    warnings: list[str]


class DrillRow(BaseModel):
    host: str
    at: str
    ok: bool
    snapshot: int | None
    checked_copy: bool
    problems: list[str]


async def list_snapshots(box: Context, caller: Caller, host: str) -> Listing[SnapshotRow]:
    """Newest first."""
    _, stored = await find_instance(box, caller, host)
    return Listing(items=await _snapshot_rows(box, stored.record.id))


@at_its_owner
async def _snapshot_rows(box: Context, instance_id: str) -> list[SnapshotRow]:
    snapshots = await _snapshots(box, box.storage.holding(box.activator.find(instance_id).record))
    return [_row(snapshot, uploaded) for snapshot, uploaded in snapshots.items()]


async def back_up(box: Context, caller: Caller, host: str) -> SnapshotRow:
    await box.storage.moves.secure(holding := await _holding(box, caller, host))
    snapshot = await box.storage.saver.save(holding, Occasion.BACKUP)
    if snapshot is None:
        raise NotFound(f"{holding.record.host} has no data yet")
    try:
        await box.storage.uploader.send(holding)
    except StoreDown as error:
        error.hint = (
            f"snapshot {snapshot.number} waits on the box for the store, or for a newer one"
        )
        raise
    return _row(snapshot)


async def restore_snapshot(
    box: Context, caller: Caller, host: str, settings: RestoreSettings
) -> Replacement:
    holding = await _to_replace(box, caller, host)
    snapshot = await _find_snapshot(box, holding, settings.snapshot)
    if settings.snapshot is None:
        await _refuse_if_unchanged(box, holding, snapshot)
    stop = partial(box.activator.interrupt, holding.record.id, lambda: holding.running)
    try:
        replaced = await box.storage.replacer.restore(holding, snapshot, stop)
    except Damaged as error:
        error.hint = "the data is as it was; choose an older --snapshot"
        raise
    return _replacement(holding, replaced, snapshot)


async def import_data(
    box: Context, caller: Caller, host: str, upload: Path, *, is_archive: bool
) -> Replacement:
    holding = await _to_replace(box, caller, host)
    stop = partial(box.activator.interrupt, holding.record.id, lambda: holding.running)
    had_database = DATABASE_NAME in holding.status.databases
    # Nothing says how old the data is, so it gets only the current release's migration.
    past = [each.release.id for each in box.declared.apps[holding.record.app_id].past_migrations]
    replaced = await box.storage.replacer.take_in(
        holding, upload, stop, past, is_archive=is_archive
    )
    result = _replacement(holding, replaced)
    if had_database and DATABASE_NAME not in holding.status.databases:
        result.warnings.append(f"the new data has no {DATABASE_NAME} with tables at its top level")
    return result


@asynccontextmanager
async def pulled(
    box: Context, caller: Caller, host: str, number: int | None, *, as_archive: bool
) -> AsyncIterator[Path]:
    """The data as it is now, or as a snapshot holds it. Wakes nothing."""
    async with exported(
        box, await _holding(box, caller, host), number, as_archive=as_archive
    ) as out:
        yield out


@asynccontextmanager
async def exported(
    box: Context, holding: Holding, number: int | None, *, as_archive: bool
) -> AsyncIterator[Path]:
    if number is None:
        await box.storage.moves.secure(holding)
    services = box.storage.services
    with services.workspace() as work:
        root = holding.local.paths.data
        if number is None and not holding.running:
            inspect = partial(box.storage.custody.inspect, holding, Lane.URGENT)
            finding = await holding.unless_woken(inspect)
            if finding and finding.fault and not as_archive:
                raise NotFound(
                    finding.fault, "pull a --snapshot, or the files as they are by --dir"
                )
        if number is not None or holding.status.dropped:
            snapshot, root = await _find_snapshot(box, holding, number), work / "data"
            async with holding.transferring:
                await services.helpers.run(Lane.URGENT, restore, holding.series, snapshot, root)
        yield await export(box, root, work / "out", as_archive=as_archive)


async def export(box: Context, root: Path, out: Path, *, as_archive: bool) -> Path:
    job, source = (
        (export_directory, root) if as_archive else (export_database, root / DATABASE_NAME)
    )
    await box.storage.services.helpers.run(Lane.URGENT, job, source, out)
    return out


async def verify(box: Context, caller: Caller, host: str, *, everything: bool) -> DrillRow:
    holding = await _holding(box, caller, host)
    drill = await box.drills.drill(holding, Lane.URGENT, everything=everything)
    return DrillRow(
        host=holding.record.host,
        at=format_time(drill.at),
        ok=not drill.problems,
        snapshot=drill.snapshot,
        checked_copy=drill.checked_copy,
        problems=drill.problems,
    )


async def dismiss_notices(box: Context, caller: Caller, host: str) -> None:
    await (await _holding(box, caller, host)).update(notices=[])


async def _holding(box: Context, caller: Caller, host: str) -> Holding:
    _, stored = await find_instance(box, caller, host)
    return box.storage.holding(box.activator.find(stored.record.id).record)


async def _to_replace(box: Context, caller: Caller, host: str) -> Holding:
    """A replica that cannot be had must not prevent this. It is then left in the store."""
    holding = await _holding(box, caller, host)
    with suppress(CarlosError):
        await box.storage.moves.secure(holding)
    return holding


async def _snapshots(box: Context, holding: Holding) -> dict[Snapshot, bool]:
    """Whether each has been uploaded, newest first."""
    waiting = await in_thread(holding.series.waiting)
    stored = await box.storage.services.helpers.run(Lane.URGENT, holding.series.stored)
    return {one: one in stored for one in sorted({*waiting[:1], *stored}, reverse=True)}


async def _find_snapshot(box: Context, holding: Holding, number: int | None) -> Snapshot:
    return choose(await _snapshots(box, holding), number, holding.record.host)


def choose(newest_first: Iterable[Snapshot], number: int | None, host: str) -> Snapshot:
    """The snapshot with this number, or the newest."""
    for snapshot in newest_first:
        if number in (None, snapshot.number):
            return snapshot
    which = "yet" if number is None else number
    raise NotFound(f"{host} has no snapshot {which}", "see `carlos db snapshots`")


async def _refuse_if_unchanged(box: Context, holding: Holding, newest: Snapshot) -> None:
    """Whoever restores wants other data than the present, so they must choose a snapshot."""
    services = box.storage.services
    if holding.status.dropped:
        is_same = holding.stored == newest
    else:
        is_rotten = (await in_thread(holding.local.look)).rot
        at_rest = None if holding.running else holding.sealed
        order = Order(holding.local.paths.data, newest, holding.series, at_rest=at_rest)
        with services.workspace() as work:
            is_same = not is_rotten and await services.helpers.run(
                Lane.URGENT, holds_the_same, order, work
            )
    if is_same:
        earlier = [str(one) for one in await _snapshots(box, holding) if one < newest]
        raise Conflict(
            f"the data of {holding.record.host} already equals {newest}, the newest",
            f"choose an earlier one with --snapshot: {', '.join(earlier[:_EARLIER_SHOWN])}"
            if earlier
            else "there is no earlier one",
        )


def _replacement(
    holding: Holding, replaced: Replaced, restored: Snapshot | None = None
) -> Replacement:
    return Replacement(
        restored=_row(restored) if restored else None,
        undo=_row(replaced.before) if replaced.before else None,
        set_aside=replaced.set_aside,
        warnings=[holding.problem] if holding.problem else [],
    )


def _row(snapshot: Snapshot, uploaded: bool = True) -> SnapshotRow:
    return SnapshotRow(
        id=snapshot.number,
        epoch=snapshot.epoch,
        taken_at=format_time(snapshot.taken_at),
        occasion=snapshot.occasion,
        size=snapshot.size,
        uploaded=uploaded,
    )
