"""An instance's data: its snapshots, backup, restore, pull, import and verify."""

from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from carlos.base import files
from carlos.base.jobs import Priority
from carlos.base.layout import DATABASE_NAME
from carlos.base.tasks import in_thread
from carlos.control.context import Caller, Context, Listing, find_instance
from carlos.control.remote_calls import at_its_owner
from carlos.db.journal.journal import DATA_RESTORED
from carlos.engine.drill import drill
from carlos.engine.instance import Instance
from carlos.model.errors import BadInput, CarlosError, Closed, Conflict, Damaged, NotFound
from carlos.model.instance import messages as m
from carlos.model.instance.state import Copy
from carlos.model.snapshots import Occasion, Snapshot
from carlos.model.times import format_time, parse_moment
from carlos.storage.log.history import moment_of, restore_moment
from carlos.storage.saving import read_back
from carlos.storage.services import Data
from carlos.storage.snapshots import databases
from carlos.storage.snapshots.capture import Order, holds_the_same
from carlos.storage.snapshots.exchange import accept
from carlos.storage.snapshots.export import export_database, export_directory
from carlos.storage.snapshots.restore import Restored, restore
from carlos.storage.snapshots.series import Series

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
    at: str | None = None  # a time or a duration ago, in place of a snapshot


class Used(BaseModel):
    """The moment that was found for a time."""

    moment: str
    passed_over: str | None  # why a later one could not be used


class Pulled(NamedTuple):
    path: Path
    used: Used | None  # if a time was given


class Replacement(BaseModel):
    restored: SnapshotRow | None  # None for a time
    used: Used | None = None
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
    """An instance's snapshots, newest first."""
    _, stored = await find_instance(box, caller, host)
    return Listing(items=await _snapshot_rows(box, stored.record.id))


@at_its_owner
async def _snapshot_rows(box: Context, instance_id: str) -> list[SnapshotRow]:
    async with (instance := box.instances.find(instance_id)).holding(m.Read()):
        snapshots = await _snapshots(instance.data)
    return [_row(snapshot, uploaded) for snapshot, uploaded in snapshots.items()]


async def back_up(box: Context, caller: Caller, host: str) -> SnapshotRow:
    instance = await _instance(box, caller, host)
    if (snapshot := await instance.ask(m.Save(Occasion.BACKUP))) is None:
        raise NotFound(f"{instance.record.host} has no data yet")
    return _row(snapshot)


async def restore_snapshot(
    box: Context, caller: Caller, host: str, settings: RestoreSettings
) -> Replacement:
    instance = await _instance(box, caller, host)
    if (until := time_asked_for(box, settings.at, settings.snapshot)) is not None:
        return await _restore_time(box, instance, until)
    with box.services.workspace() as built:
        async with instance.holding(m.Read()):
            snapshot = await _find_snapshot(data := instance.data, settings.snapshot)
            if settings.snapshot is None:
                await _refuse_if_unchanged(box, instance, snapshot)
            try:
                run = box.services.jobs.run
                restored = await run(
                    Priority.URGENT, restore, data.series, snapshot, built / "data"
                )
            except Damaged as error:
                error.hint = "the data is as it was; choose an older --snapshot"
                raise
        request = m.Replace(str(built), restored.contents, restored.about, is_import=False)
        result = await _replace(instance, request, str(snapshot))
    result.restored = _row(snapshot)
    return result


async def _restore_time(box: Context, instance: Instance, until: float) -> Replacement:
    with box.services.workspace() as built:
        async with instance.holding(m.Read()):
            data = instance.data
            restored, used = await as_of(box, data.series, data.stored, until, built / "data")
        request = m.Replace(str(built), restored.contents, restored.about, is_import=False)
        result = await _replace(instance, request, f"the data of {used.moment}")
    result.used = used
    result.warnings += [f"{name} was damaged at that moment" for name in restored.contents.damaged]
    return result


def time_asked_for(box: Context, at: str | None, number: int | None = None) -> float | None:
    """Parse the time of `--at`. `number` is that of `--snapshot`, which excludes it."""
    if at is None:
        return None
    if number is not None:
        raise BadInput("--at and --snapshot cannot be used together", "choose one")
    if (until := parse_moment(at, now := box.clock.utc())) > now:
        raise BadInput(f"{at!r} is in the future", f"the box's time is {format_time(now)}")
    return until


async def as_of(
    box: Context, series: Series, newest: Snapshot | None, until: float, target: Path
) -> tuple[Restored, Used]:
    """Build in `target` the last whole moment up to a time."""
    run = box.services.jobs.run
    try:
        restored = await run(
            Priority.URGENT, restore_moment, series, target, until=until, expected=newest
        )
    except Damaged as error:
        message = f"there is no data of {format_time(until)} to be had: {error.message}"
        raise Damaged(message, "nothing was changed") from None
    moment = restored.moment
    if moment is None:
        moment = await run(Priority.URGENT, moment_of, series, restored.snapshot) / 1000
    shown = format_time(moment, milliseconds=True)  # so that it names the same data as --at
    return restored, Used(moment=shown, passed_over=restored.passed_over)


async def import_data(
    box: Context, caller: Caller, host: str, upload: Path, *, is_archive: bool
) -> Replacement:
    """Replace an instance's data with an upload.

    A single database replaces only the instance's own, and its other files stay.
    """
    instance = await _instance(box, caller, host)
    had_database = DATABASE_NAME in instance.state.status.databases
    # Nothing says how old the data is, so it gets only the current release's migration.
    past = [each.release.id for each in instance.declared.app.past_migrations]
    about = {"migrated": " ".join(past)} if past else {}
    with box.services.workspace() as built:
        try:
            run = box.services.jobs.run
            contents = await run(
                Priority.URGENT, accept, upload, built / "data", is_archive=is_archive
            )
        except Damaged as error:
            raise BadInput(error.message, "the instance's data is as it was") from None
        request = m.Replace(
            str(built), contents, about, is_import=True, keeps_other_files=not is_archive
        )
        result = await _replace(instance, request, None)
    if had_database and DATABASE_NAME not in contents.databases:
        result.warnings.append(f"the new data has no {DATABASE_NAME} with tables at its top level")
    return result


async def _replace(instance: Instance, request: m.Replace, restored: str | None) -> Replacement:
    before, aside = await instance.ask(request)
    if aside and before:
        before = await _discard_if_saved(instance, Path(aside), before)
    if restored:
        instance.data.log(f"restored {restored}", DATA_RESTORED)
    else:
        instance.data.log("imported new data")
    warnings = []
    try:
        await instance.ask(m.Save(Occasion.PARK))
    except Closed:
        pass  # it is being moved or stopped, and either saves it
    except CarlosError as error:  # the command has done its work all the same
        warnings.append(f"the new data is not saved yet: {error}")
    return Replacement(
        restored=None,
        undo=_row(before) if before else None,
        set_aside=bool(aside and not before),
        warnings=warnings,
    )


async def _discard_if_saved(instance: Instance, aside: Path, before: Snapshot) -> Snapshot | None:
    """Remove the replaced files if their snapshot verifies.

    It must be read back, because it builds on chunks that were stored long ago.
    """
    try:
        await read_back(instance.data, before)
    except CarlosError as error:
        notice = f"the replaced files are kept in {aside}, as {error.message}"
        with suppress(CarlosError):  # the answer says so too
            await instance.ask(m.Amend(notice=notice))
        return None
    await in_thread(files.remove_tree, aside)
    files.remove_if_empty(aside.parent)
    return before


@asynccontextmanager
async def pulled(
    box: Context,
    caller: Caller,
    host: str,
    number: int | None,
    *,
    as_archive: bool,
    at: str | None = None,
) -> AsyncIterator[Pulled]:
    """Yield a file of the data as it is now, in a snapshot or at a time. This wakes nothing."""
    instance, until = await _instance(box, caller, host), time_asked_for(box, at, number)
    async with exported(box, instance, number, until, as_archive=as_archive) as out:
        yield out


@asynccontextmanager
async def exported(
    box: Context, instance: Instance, number: int | None, until: float | None, *, as_archive: bool
) -> AsyncIterator[Pulled]:
    is_present, used = number is None and until is None, None
    with box.services.workspace() as work:
        async with instance.holding(m.Read()):
            if is_present and (fault := await instance.ask(m.Examine())) and not as_archive:
                raise NotFound(fault, "pull a --snapshot, or the files as they are by --dir")
            data, root = instance.data, work / "data"
            if is_present and instance.state.copy is not Copy.ABSENT:
                root = data.paths.data
            elif until is not None:
                _, used = await as_of(box, data.series, data.stored, until, root)
            else:
                snapshot = await _find_snapshot(data, number)
                await box.services.jobs.run(Priority.URGENT, restore, data.series, snapshot, root)
            with box.instances.effects.writers_of(instance.record) as writers:
                out = await export(box, root, work / "out", writers, as_archive=as_archive)
        yield Pulled(out, used)


async def export(
    box: Context, root: Path, out: Path, writers: Collection[int] = (), *, as_archive: bool
) -> Path:
    job, source = (
        (export_directory, root) if as_archive else (export_database, root / DATABASE_NAME)
    )
    await box.services.jobs.run(
        Priority.URGENT, job, source, out, partial(databases.copy, writers=writers)
    )
    return out


async def verify(box: Context, caller: Caller, host: str, *, everything: bool) -> DrillRow:
    instance = await _instance(box, caller, host)
    report = await drill(instance, Priority.URGENT, everything=everything)
    return DrillRow(
        host=instance.record.host,
        at=format_time(report.at),
        ok=not report.problems,
        snapshot=report.snapshot,
        checked_copy=report.checked_copy,
        problems=report.problems,
    )


async def dismiss_notices(box: Context, caller: Caller, host: str) -> None:
    await (await _instance(box, caller, host)).ask(m.Amend({"notices": []}))


async def _instance(box: Context, caller: Caller, host: str) -> Instance:
    _, stored = await find_instance(box, caller, host)
    return box.instances.find(stored.record.id)


async def _snapshots(data: Data) -> dict[Snapshot, bool]:
    """An instance's snapshots, newest first, and whether each has been uploaded."""
    waiting = await in_thread(data.series.waiting)
    stored = await data.services.jobs.run(Priority.URGENT, data.series.stored)
    return {one: one in stored for one in sorted({*waiting[:1], *stored}, reverse=True)}


async def _find_snapshot(data: Data, number: int | None) -> Snapshot:
    return choose(await _snapshots(data), number, data.record.host)


def choose(newest_first: Iterable[Snapshot], number: int | None, host: str) -> Snapshot:
    """The snapshot with this number, or the newest."""
    for snapshot in newest_first:
        if number in (None, snapshot.number):
            return snapshot
    which = "yet" if number is None else number
    raise NotFound(f"{host} has no snapshot {which}", "see `carlos db snapshots`")


async def _refuse_if_unchanged(box: Context, instance: Instance, newest: Snapshot) -> None:
    """Refuse to restore the newest snapshot by default if that would change nothing."""
    data, state = instance.data, instance.state
    if data.status.dropped:
        is_same = data.stored == newest and not data.status.replica
    else:
        is_rotten = (await in_thread(data.local.look)).rot
        at_rest = None if state.copy is Copy.IN_USE else state.sealed
        order = Order(data.paths.data, newest, data.series, at_rest=at_rest, accepts_damage=True)
        with (
            data.services.workspace() as work,
            box.instances.effects.writers_of(data.record) as writers,
        ):
            run, order = data.services.jobs.run, replace(order, writers=writers)
            is_same = not is_rotten and await run(Priority.URGENT, holds_the_same, order, work)
    if is_same:
        earlier = [str(one) for one in await _snapshots(data) if one < newest]
        raise Conflict(
            f"the data of {data.record.host} already equals {newest}, the newest",
            f"choose an earlier one with --snapshot: {', '.join(earlier[:_EARLIER_SHOWN])}"
            if earlier
            else "there is no earlier one",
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
