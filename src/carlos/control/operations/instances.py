"""Instances: list and create, and report what a deletion left."""

import secrets
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

from carlos.base.files import new_id
from carlos.control.context import (
    Caller,
    Context,
    Listing,
    amend,
    find_app,
    find_instance,
    named,
    until_observed,
)
from carlos.control.operations import bounds, copies
from carlos.control.operations.configuring import Variables
from carlos.control.operations.domains import require_right_to, take_name, taken
from carlos.control.remote_calls import at_its_owner, at_their_owners, on_every_box
from carlos.db.catalog import keys
from carlos.db.catalog.interface import ABSENT, Stored
from carlos.engine.instance import Instance
from carlos.model import names
from carlos.model.errors import AlreadyExists, Conflict
from carlos.model.instance.messages import Confirm
from carlos.model.lifecycle import State
from carlos.model.records import App, DataStatus, FailedStart, InstanceRecord
from carlos.model.times import format_optional_time, format_time, parse_duration

# Whether a write that has been acknowledged would be lost with the box's disk: no, perhaps, or
# yes, because the store is on that disk too.
Durability = Literal["confirmed", "behind", "local"]


class NoticeRow(BaseModel):
    at: str
    text: str


class InstanceRow(BaseModel):
    host: str
    app: str
    id: str
    state: State
    version: str | None
    reason: str | None
    last_output: str | None
    url: str
    hibernate: bool
    box: str | None  # in a fleet
    data_dir: str
    saved_at: str | None
    durability: Durability | None = None  # unknown, from a box of an older version
    behind_since: str | None = None
    upload_lag_seconds: float | None
    store_error: str | None
    drilled_at: str | None
    data_problems: list[str]
    notices: list[NoticeRow]
    copy_of: copies.OriginRow | None = None
    suspended: bool = False  # it is asleep, and its process is frozen
    static: bool = False  # it is a static site, and so always asleep
    failed_start: FailedStart | None = None  # its last start, even if what failed has been replaced
    pinned: bool = False  # to its `version`
    expires_at: str | None = None


class CreatedInstance(InstanceRow):
    created: bool  # False: it was there already


class InstanceSettings(copies.CopySettings, BaseModel):
    """A repeat may change `hibernate` and `expires`, and nothing else."""

    env: dict[str, str] = {}
    secrets: dict[str, str] = {}
    hibernate: bool | None = None
    wait: bool = False


class Deleted(BaseModel):
    host: str
    kept_at: str | None
    kept_in_store: bool


async def list_instances(
    box: Context, caller: Caller, app_name: str, after: str, limit: int
) -> Listing[InstanceRow]:
    prefix = keys.instance((await find_app(box, caller, app_name)).record.id)
    page = await box.catalog.page(prefix, after=prefix + after, limit=limit)
    ids = [entry.key.removeprefix(prefix) for entry in page.entries]
    rows = [*await _rows(box, ids), *_stranded(box, ids)]
    return Listing(items=sorted(rows, key=lambda row: row.id), next=page.cursor(prefix))


def _stranded(box: Context, instance_ids: list[str]) -> Iterator[InstanceRow]:
    for record in filter(None, map(box.declared.instances.get, instance_ids)):
        if box.fleet and (stopped := box.fleet.view.waits_for(record.id)):
            fields = InstanceRow.model_fields
            unknown = {name: None for name, field in fields.items() if field.is_required()}
            known = {
                **record.model_dump(include={"id", "host", "hibernate"}),
                "app": box.declared.apps[record.app_id].name,
                "state": State.FAILED,
                "reason": f"its data is on box {stopped.name}, which has stopped",
                "url": box.site.url(record.host),
                "box": stopped.name,
                "data_dir": "",
                "data_problems": [],
                "notices": [],
                "static": box.declared.spec(record).is_static,
                "copy_of": copies.origin_row(record),
                "pinned": record.pin is not None,
            }
            yield InstanceRow.model_validate(unknown | known)


@at_their_owners
async def _rows(box: Context, instance_ids: list[str]) -> list[InstanceRow]:
    found = filter(None, map(box.instances.living.get, instance_ids))
    return [row(box, one) for one in found]


@at_its_owner
async def _one_row(box: Context, instance_id: str) -> InstanceRow:
    return row(box, box.instances.find(instance_id))


@at_its_owner
async def _until_it_answers(box: Context, instance_id: str) -> None:
    await box.instances.find(instance_id).ask(Confirm("instances create --wait"))


async def show_instance(box: Context, caller: Caller, host: str) -> InstanceRow:
    _, stored = await find_instance(box, caller, host)
    return await _one_row(box, stored.record.id)


async def create_instance(
    box: Context,
    caller: Caller,
    app_name: str,
    host: str,
    settings: InstanceSettings,
    *,
    only_if_new: bool = False,
) -> CreatedInstance:
    host, source = names.host_name(host), await copies.find_source(box, caller, settings)
    lasts = None if settings.expires is None else parse_duration(settings.expires)
    expires_at = None if lasts is None else box.clock.utc() + lasts

    def variables_for(instance: InstanceRecord) -> Variables:
        return Variables.sealed(box, instance, settings.env, settings.secrets)

    def as_asked(instance: InstanceRecord) -> InstanceRecord:
        wanted = settings.hibernate
        instance = instance if expires_at is None else instance.but(expires_at=expires_at)
        return instance if wanted is None else instance.but(hibernate=wanted)

    while True:
        app = await find_app(box, caller, app_name)
        if existing := await own_instance_at(box, caller, app.record, host):
            if only_if_new:
                raise AlreadyExists(f"there is already an instance at {host!r}")
            copies.require_same_request(existing.record, source, settings)
            # Otherwise a second customer who picks this name would get the first one's data.
            if variables_for(existing.record).applied_to(existing.record) != existing.record:
                raise Conflict(
                    f"there is already an instance at {host!r}, with other variables or secrets",
                    "choose another host, or change those with `carlos env set --host`",
                )
            instance = await amend(box, existing, as_asked)
            break
        instance = _new_instance(box, app.record, host)
        instance = copies.like_its_source(source, instance, settings) if source else instance
        instance = as_asked(variables_for(instance).applied_to(instance))
        if source:
            async with copies.copying(box, source, instance, settings) as (instance, status):
                is_made = await _declare_copy(box, caller, app.record, instance, status)
        else:
            is_made = await take_name(box, caller, host, instance, app.unchanged)
        if is_made:
            await until_observed(box, keys.instance(instance.app_id, instance.id), instance)
            break
    if settings.wait:
        await _until_it_answers(box, instance.id)
    return CreatedInstance(**dict(await _one_row(box, instance.id)), created=existing is None)


async def _declare_copy(
    box: Context, caller: Caller, app: App, copy: InstanceRecord, status: DataStatus
) -> bool:
    """The app may have changed while the data was copied, so it is read again."""
    stored = await find_app(box, caller, app.name)
    conditions = stored.unchanged | {keys.purged(copy.id): ABSENT}  # or a late commit could land
    return stored.record.id == app.id and await take_name(
        box, caller, copy.host, copy, conditions, status=status
    )


async def own_instance_at(
    box: Context, caller: Caller, app: App | None, host: str
) -> Stored[InstanceRecord] | None:
    """This app's instance at a host, or None if the host is free.

    Raises Conflict if the app cannot have that host.
    """
    stored = await named(box, keys.host_name(host), InstanceRecord)
    if stored is None:
        await require_right_to(box, caller, host)
        await bounds.room_for(box, caller.account.id, "instances")
    elif stored.record.deletion:
        raise Conflict(f"the instance at {host!r} is being deleted", "try again in a moment")
    elif app is None or stored.record.app_id != app.id:
        raise Conflict(taken(host).message, "choose another --host")
    elif stored.record.host != host:
        raise Conflict(f"{host!r} is attached to {stored.record.host}", "detach it first")
    return stored


def row(box: Context, instance: Instance) -> InstanceRow:
    instance.notice_writes()  # so that a lag of none can be relied on
    state, record = instance.state, instance.record
    status, stored, failure = state.status, state.stored_snapshot, state.trouble
    lagging_since, running = state.behind_since, state.serving.spec if state.serving else state.spec
    drill_problems = status.drill.problems if status.drill else []
    durability: Durability = "confirmed" if state.is_confirmed else "behind"
    if not (state.settings.is_store_remote or state.confirms):
        durability = "local"
    since = (state.unconfirmed_since or box.clock.utc()) if durability == "behind" else None
    return InstanceRow(
        host=record.host,
        app=instance.declared.app.name,
        id=record.id,
        state=state.shown,
        suspended=state.process is State.SUSPENDED,
        version=running.version if running else None,
        reason=str(failure) if failure else box.instances.builds.failure_of(instance),
        last_output=failure.output if failure else None,
        url=box.site.url(record.host),
        hibernate=record.hibernate,
        box=box.fleet.me.name if box.fleet else None,
        data_dir=str(box.layout.instance(record.app_id, record.id).data),
        saved_at=format_time(stored.taken_at) if stored else None,
        durability=durability,
        behind_since=format_time(since) if since else None,
        upload_lag_seconds=round(box.clock.utc() - lagging_since, 1) if lagging_since else None,
        store_error=box.instances.store_health.outage,
        drilled_at=format_time(status.drill.at) if status.drill else None,
        data_problems=[
            *filter(None, [state.problem, instance.cannot_leave]),
            *(f"the last drill found that {problem}" for problem in drill_problems),
        ],
        notices=[NoticeRow(at=format_time(one.at), text=one.text) for one in status.notices],
        copy_of=copies.origin_row(record),
        static=state.is_static,
        failed_start=state.last_good.failed_start,
        pinned=record.pin is not None,
        expires_at=format_optional_time(record.expires_at),
    )


async def left_of(box: Context, deleted: list[InstanceRecord], *, purge: bool) -> list[Deleted]:
    """What remains of deleted instances.

    Every box is asked, because any that has had an instance may still have its logs.
    """
    of_each_box = await _left_here(box, deleted, purge)
    return [
        max(reports, key=lambda report: (report.kept_in_store, report.kept_at is not None))
        for reports in zip(*of_each_box, strict=True)
    ]


@on_every_box
async def _left_here(box: Context, deleted: list[InstanceRecord], purge: bool) -> list[Deleted]:
    for record in deleted:
        is_here = box.layout.instance(record.app_id, record.id).root.exists()
        if purge and (is_here or record.id in box.instances.owned):
            await box.instances.delete(record, purge=True)
    return [_deleted(box, record) for record in deleted]


def _deleted(box: Context, instance: InstanceRecord) -> Deleted:
    data = box.layout.instance(instance.app_id, instance.id).data
    kept = box.instances.owned.get(instance.id)
    return Deleted(
        host=instance.host,
        kept_at=str(data) if data.exists() else None,
        kept_in_store=bool(kept and kept.state.status.stored),
    )


def _new_instance(box: Context, app: App, host: str) -> InstanceRecord:
    return InstanceRecord(
        id=new_id(),
        created_at=box.clock.utc(),
        app_id=app.id,
        host=host,
        sealed_admin_token=box.vault.seal(secrets.token_hex(32)),
        sealed_instance_key=box.vault.seal(secrets.token_hex(32)),
    )
