"""Copies: a new instance that begins with another's data and variables.

The data is in the store before the instance is declared, and one commit names both. So a copy
never serves an empty directory, whichever box takes it, and a failure leaves no instance.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from pydantic import BaseModel, Field

from carlos.base.jobs import Priority
from carlos.base.tasks import uninterrupted
from carlos.control.context import Caller, Context, find_instance
from carlos.control.operations import data
from carlos.control.remote_calls import at_its_owner
from carlos.db.catalog import keys
from carlos.db.catalog.interface import ABSENT
from carlos.model.errors import BadInput, CarlosError, Conflict
from carlos.model.instance import messages as m
from carlos.model.records import DataStatus, InstanceRecord, Origin, Record
from carlos.model.snapshots import Occasion
from carlos.model.times import format_time
from carlos.storage.copies import store_first_snapshot
from carlos.storage.snapshots.restore import restore
from carlos.storage.snapshots.series import Series


class CopySettings(BaseModel, extra="forbid"):
    source: str | None = Field(None, alias="from")  # the host to copy
    at: str | None = None
    with_secrets: bool = False
    with_schedules: bool = False
    expires: str | None = None  # a duration from now, which a repeat renews


class OriginRow(BaseModel):
    host: str
    moment: str
    passed_over: str | None
    damaged: list[str] = []
    with_secrets: bool
    with_schedules: bool


def origin_row(record: InstanceRecord) -> OriginRow | None:
    return OriginRow.model_validate(record.origin.model_dump()) if record.origin else None


async def find_source(
    box: Context, caller: Caller, settings: CopySettings
) -> InstanceRecord | None:
    """The instance to copy, if any. The caller needs the same right to it as for a pull."""
    if settings.source is None:
        if settings.at is not None or settings.with_secrets or settings.with_schedules:
            raise BadInput("--at, --with-secrets and --with-schedules need --from")
        if settings.expires is not None:
            raise BadInput("--expires needs --from", "only a copy can expire")
        return None
    source = (await find_instance(box, caller, settings.source))[1].record
    flags = [name for name in ("with_secrets", "with_schedules") if getattr(settings, name)]
    caller.remarks.extend([f"from={source.host}", *flags])
    if box.instances.effects.has_older_box:  # it would give a copy its secrets and ticks
        raise Conflict("a box of the fleet is too old to run a copy", "finish the upgrade")
    return source


def require_same_request(
    existing: InstanceRecord, source: InstanceRecord | None, settings: CopySettings
) -> None:
    """Refuse to pass an instance off as the copy that is asked for, unless it is that copy."""
    origin = existing.origin
    made = origin and (origin.id, origin.at, origin.with_secrets, origin.with_schedules)
    if source and made != (source.id, settings.at, settings.with_secrets, settings.with_schedules):
        raise Conflict(
            f"there is already an instance at {existing.host!r}, and it is not such a copy",
            "choose another host, or delete that instance first",
        )
    if settings.expires is not None and existing.expires_at is None:
        raise Conflict(
            f"{existing.host} was made without --expires, which would destroy its data",
            "choose another host, or delete that instance first",
        )


def like_its_source(
    source: InstanceRecord, new: InstanceRecord, settings: CopySettings
) -> InstanceRecord:
    """A copy with its source's variables, and with the pin that the data may have migrated to."""
    secrets = source.secrets if settings.with_secrets else {}
    pin = source.pin if source.app_id == new.app_id else None
    return new.but(env=source.env, secrets=secrets, pin=pin)


@asynccontextmanager
async def copying(
    box: Context, source: InstanceRecord, new: InstanceRecord, settings: CopySettings
) -> AsyncIterator[tuple[InstanceRecord, DataStatus]]:
    """Store a copy's data, and yield the records to commit. If they are not, it is erased."""
    until = data.time_asked_for(box, settings.at)
    try:
        status, used, damaged = await _store_data(box, source.id, new, until)
        origin = Origin(
            id=source.id,
            host=source.host,
            at=settings.at,
            moment=used.moment,
            passed_over=used.passed_over,
            damaged=damaged,
            with_secrets=settings.with_secrets,
            with_schedules=settings.with_schedules,
            data_began=source.data_began if source.app_id == new.app_id else new.created_at,
        )
        if box.fleet is None:  # a fleet's box reads the status as it claims the instance
            box.instances.first_statuses[new.id] = status
        yield new.but(origin=origin), status
    finally:
        await uninterrupted(_erase_unless_declared(box, new))


async def _erase_unless_declared(box: Context, new: InstanceRecord) -> None:
    undeclared = {keys.instance(new.app_id, new.id): ABSENT, keys.data(new.id): ABSENT}
    with suppress(CarlosError):  # the caller is to hear of the first failure
        if await box.catalog.commit(conditions=undeclared, puts={keys.purged(new.id): Record()}):
            box.instances.first_statuses.pop(new.id, None)


@at_its_owner
async def _store_data(
    box: Context, source_id: str, new: InstanceRecord, until: float | None
) -> tuple[DataStatus, data.Used, list[str]]:
    """Returns the copy's status, the moment of its data, and its damaged databases."""
    source, run = box.instances.find(source_id), box.services.jobs.run
    used = data.Used(moment=format_time(box.clock.utc(), milliseconds=True), passed_over=None)
    with box.services.workspace() as work:
        root = work / "data"
        async with source.holding(m.Read()):
            if until is not None:
                old = source.data
                restored, used = await data.as_of(box, old.series, old.stored, until, root)
            elif snapshot := await source.ask(m.Save(Occasion.PARK)):
                restored = await run(Priority.URGENT, restore, source.data.series, snapshot, root)
            elif source.state.status.holds_data:
                raise Conflict(f"{source.record.host} has no snapshot to copy", "see its notices")
            else:
                return DataStatus(), used, []
        # Another app's versions and migrations say nothing about this app's.
        about = (restored.about if new.app_id == source.record.app_id else {}) | {"host": new.host}
        series, now = Series.of_instance(box.services.store, new.id), box.clock.utc()
        status = await run(
            Priority.URGENT, store_first_snapshot, root, restored.contents, about, series, now
        )
    return status, used, list(restored.contents.damaged)
