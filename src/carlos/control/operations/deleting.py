"""Deleting apps and instances, and what can be done with the data that is kept of them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from pydantic import BaseModel

from carlos.base import files
from carlos.base.jobs import Priority
from carlos.base.tasks import in_thread
from carlos.control.context import (
    Caller,
    Context,
    Listing,
    find_app,
    find_instance,
    mark_deleted,
    until_observed,
)
from carlos.control.operations import data, domains
from carlos.control.operations.apps import forget_templates
from carlos.control.operations.instances import (
    Deleted,
    InstanceRow,
    left_of,
    own_instance_at,
    show_instance,
)
from carlos.control.remote_calls import on_every_box
from carlos.db.catalog import keys
from carlos.db.catalog.interface import Stored, load, load_all
from carlos.model import names
from carlos.model.errors import Conflict, NotFound
from carlos.model.instance.messages import Fenced, Save
from carlos.model.instance.state import Ownership
from carlos.model.records import App, DataStatus, InstanceRecord, Tenure
from carlos.model.snapshots import Snapshot
from carlos.model.times import format_time
from carlos.storage.snapshots.restore import restore
from carlos.storage.snapshots.series import Series

_SEE_LIST = "see `carlos instances list --deleted`"


class KeptRow(BaseModel):
    host: str
    app: str
    id: str
    deleted_at: str | None  # unknown for the oldest
    saved_at: str | None
    size: int  # of its newest snapshot


class _Kept(NamedTuple):
    stored: Stored[InstanceRecord]
    app_name: str

    @property
    def record(self) -> InstanceRecord:
        return self.stored.record


async def delete_instance(
    box: Context, caller: Caller, app_name: str, host: str, *, purge: bool
) -> Deleted:
    """Delete an instance.

    A purge also destroys what the account has kept of earlier instances at its host.
    """
    _, stored = await find_instance(box, caller, host, app_name)
    record = stored.record
    if record.host != names.host_name(host):
        raise Conflict(f"{host!r} is only attached to {record.host}", "see `carlos domains detach`")
    await mark_deleted(box, stored, purge=purge)
    if purge:
        await _purge(box, await _kept_at(box, caller, record.host))
    return (await left_of(box, [record], purge=purge))[0]


async def delete_app(box: Context, caller: Caller, name: str, *, purge: bool) -> Listing[Deleted]:
    """Delete an app.

    A purge also destroys what is kept under its name, and at its instances' hosts.
    """
    caller.require_whole_account()
    kept = await _kept(box, caller) if purge else []
    try:
        stored = await find_app(box, caller, name, even_if_deleting=True)
    except NotFound:
        if earlier := [one for one in kept if one.app_name == name]:
            return Listing(items=await _purge(box, earlier))
        raise
    app_id = stored.record.id
    records = [
        each.record for each in await load_all(box.catalog, keys.instance(app_id), InstanceRecord)
    ]
    await mark_deleted(box, stored, purge=purge)
    await forget_templates(box, app_id)
    hosts = {record.host for record in records}
    await _purge(box, [one for one in kept if one.app_name == name or one.record.host in hosts])
    return Listing(items=await left_of(box, records, purge=purge))


async def list_kept(box: Context, caller: Caller) -> Listing[KeptRow]:
    rows = []
    for kept in await _kept(box, caller):
        record = kept.record
        snapshot = Snapshot.named((await _status(box, record)).stored)
        rows.append(
            KeptRow(
                host=record.host,
                app=kept.app_name,
                id=record.id,
                deleted_at=format_time(record.deleted_at) if record.deleted_at else None,
                saved_at=format_time(snapshot.taken_at) if snapshot else None,
                size=snapshot.size if snapshot else 0,
            )
        )
    return Listing(items=rows)


async def purge_kept(
    box: Context, caller: Caller, host: str, app_name: str | None = None
) -> Deleted:
    """Destroy what deleted instances at this host left behind."""
    kept = await _kept_at(box, caller, host)
    if not any(app_name in (None, one.app_name) for one in kept):
        whose = f" of app {app_name!r}" if app_name else ""
        raise NotFound(f"no instance or kept data{whose} at {host!r}", _SEE_LIST)
    return (await _purge(box, kept))[0]


@asynccontextmanager
async def pulled(
    box: Context,
    caller: Caller,
    host: str,
    kept_id: str | None,
    number: int | None,
    *,
    as_archive: bool,
    at: str | None = None,
) -> AsyncIterator[data.Pulled]:
    """A deleted instance's data as a file: its last, or as it was in a snapshot or at a time."""
    until, used = data.time_asked_for(box, at, number), None
    record, services = (await _one_kept(box, caller, host, kept_id)).record, box.services
    if instance := box.instances.owned.get(record.id):
        async with data.exported(box, instance, number, until, as_archive=as_archive) as out:
            yield out
        return
    await _upload_kept(box, record.id)
    status, run = await _status(box, record), services.jobs.run
    series = Series.of_instance(services.store, record.id).with_status(status)
    with services.workspace() as work:
        root = work / "data"
        if until is None:
            snapshot = data.choose(await run(Priority.URGENT, series.stored), number, host)
            await run(Priority.URGENT, restore, series, snapshot, root)
        else:
            _, used = await data.as_of(box, series, Snapshot.named(status.stored), until, root)
        yield data.Pulled(await data.export(box, root, work / "out", as_archive=as_archive), used)


async def undelete(
    box: Context, caller: Caller, host: str, app_name: str | None, kept_id: str | None
) -> InstanceRow:
    """Declare a deleted instance again under its old id, so that it finds its data."""
    while True:
        kept = await _one_kept(box, caller, host, kept_id)
        old = kept.record
        try:
            app = await find_app(box, caller, app_name or kept.app_name)
        except NotFound as error:
            error.hint = "deploy it with --no-instance first, or name another with --app"
            raise
        if await own_instance_at(box, caller, app.record, old.host):
            raise Conflict(
                f"there is a new instance at {old.host!r}",
                "delete it first, or take the old data with "
                f"`carlos db pull --host {old.host} --id {old.id} --out FILE`",
            )
        record = old.but(
            app_id=app.record.id,
            domains=[],
            deletion=None,
            deleted_at=None,
            expires_at=None,
            pin=None,  # its release may have been pruned
            generation=old.generation + 1,
        )
        if record.app_id != old.app_id:
            await _move_to_app(box, record, old.app_id)
        conditions = app.unchanged | kept.stored.unchanged
        if await domains.take_name(box, caller, old.host, record, conditions, [kept.stored.key]):
            break
    await until_observed(box, keys.instance(record.app_id, record.id), record)
    for domain in old.domains:
        with suppress(Conflict):  # another instance has taken it since
            await domains.attach(box, caller, record.host, domain)
    return await show_instance(box, caller, record.host)


@on_every_box
async def _upload_kept(box: Context, instance_id: str) -> None:
    if instance := box.instances.owned.get(instance_id):
        await instance.ask(Save(None))


@on_every_box
async def _move_to_app(box: Context, record: InstanceRecord, old_app_id: str) -> None:
    """Move a kept instance's directory into that of its new app."""
    old, new = (box.layout.instance(app, record.id).root for app in (old_app_id, record.app_id))
    if instance := box.instances.owned.get(record.id):
        instance.post(Fenced())  # ends all work on the old directory
        await instance.until(lambda state: state.ownership is Ownership.GONE)
        state, moved = instance.state, instance.record
        try:
            if old.exists():
                await in_thread(files.publish, old, new)
            box.meter.note_size(state.record, 0)
            moved = record
        finally:
            status = state.recorded_status
            box.instances.adopt(moved, status, state.last_good, state.revision, Ownership.KEPT)


async def _purge(box: Context, kept: list[_Kept]) -> list[Deleted]:
    for one in kept:
        await box.instances.delete(one.record, purge=True)
    return await left_of(box, [one.record for one in kept], purge=True) if kept else []


async def _kept(box: Context, caller: Caller) -> list[_Kept]:
    """The deleted instances that were the caller's, by host and then by age."""
    account_id = caller.account.id
    tenures = await load_all(box.catalog, keys.tenure(account_id), Tenure)
    apps = await load_all(box.catalog, keys.APPS, App)
    own = {each.record.id: each.record.name for each in tenures}
    own |= {
        each.record.id: each.record.name for each in apps if each.record.account_id == account_id
    }
    kept = [
        _Kept(stored, own[app_id])
        for stored in await load_all(box.catalog, keys.kept(), InstanceRecord)
        if (app_id := stored.record.app_id) in own and caller.may_see(account_id, app_id)
    ]
    return sorted(kept, key=lambda one: (one.record.host, one.record.created_at))


async def _kept_at(box: Context, caller: Caller, host: str) -> list[_Kept]:
    host = names.host_name(host)
    return [one for one in await _kept(box, caller) if one.record.host == host]


async def _one_kept(box: Context, caller: Caller, host: str, kept_id: str | None) -> _Kept:
    found = [one for one in await _kept_at(box, caller, host) if kept_id in (None, one.record.id)]
    if not found:
        which = f" with id {kept_id!r}" if kept_id else ""
        raise NotFound(f"no data{which} is kept of {host!r}", _SEE_LIST)
    if len(found) > 1:
        ids = ", ".join(one.record.id for one in found)
        raise Conflict(
            f"the data of {len(found)} deleted instances is kept at {host!r}",
            f"choose with --id, from oldest to newest: {ids}",
        )
    return found[0]


async def _status(box: Context, record: InstanceRecord) -> DataStatus:
    stored = await load(box.catalog, keys.data(record.id), DataStatus)
    return stored.record if stored else DataStatus()
