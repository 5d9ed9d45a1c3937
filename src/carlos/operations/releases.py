"""Releases: ship, promote, and deploy, which does both and sees the result."""

import asyncio
from collections.abc import AsyncIterable
from contextlib import suppress

from pydantic import BaseModel

from carlos.activator import Instance, WakeFailed
from carlos.catalog import keys, load_all
from carlos.core import names
from carlos.core.errors import Conflict, NotFound
from carlos.core.records import App, InstanceRecord, Release
from carlos.core.times import format_time
from carlos.operations import instances
from carlos.operations.apps import ensure_app
from carlos.operations.context import Caller, Context, amend, create_named, find_app, named
from carlos.system.files import new_id


class ReleaseRow(BaseModel):
    app: str
    version: str
    sha256: str
    size: int
    created_at: str


class Deployment(BaseModel):
    release: ReleaseRow
    answered: list[instances.InstanceRow]


async def ship(
    box: Context, caller: Caller, app_name: str, content: AsyncIterable[bytes], version: str | None
) -> ReleaseRow:
    """Store a release, and create its app if that is missing. Safe to repeat."""
    names.app_name(app_name)
    if version is not None:
        names.version_name(version)
    async with box.shelf.receive(content) as upload:
        app = (await ensure_app(box, caller, app_name)).record
        release = Release(
            id=new_id(),
            created_at=box.clock.utc(),
            app_id=app.id,
            version=version or upload.sha256[:12],
            sha256=upload.sha256,
            size=upload.size,
        )
        name_key = keys.version_name(app.id, release.version)
        if await box.catalog.get(name_key) is None:
            await box.shelf.keep(upload, release)
            await create_named(box, name_key, keys.release(app.id, release.id), release)
    stored = await _find_release(box, app, release.version)
    if stored.sha256 != release.sha256:
        raise Conflict(
            f"version {release.version!r} of {app.name} already has other content",
            "choose another --version",
        )
    return _row(app, stored)


async def promote(box: Context, caller: Caller, app_name: str, version: str) -> ReleaseRow:
    stored = await find_app(box, caller, app_name)
    release = await _find_release(box, stored.record, names.version_name(version))
    return _row(await amend(box, stored, lambda app: app.but(release_id=release.id)), release)


async def deploy(
    box: Context,
    caller: Caller,
    app_name: str,
    content: AsyncIterable[bytes],
    *,
    version: str | None,
    host: str | None,
    create_instance: bool,
) -> Deployment:
    host = names.host_name(
        f"{names.app_name(app_name)}.{box.site.domain}" if host is None else host
    )
    before = await named(box, keys.app_name(caller.account.id, app_name), App)
    create_instance = create_instance and not (before and await _instances_of(box, before.record))
    if create_instance:
        await instances.own_instance_at(box, before.record if before else None, host)

    shipped = await ship(box, caller, app_name, content, version)
    app = (await find_app(box, caller, app_name)).record
    async with box.deploys.setdefault(app.id, asyncio.Lock()):
        if create_instance:
            settings = instances.InstanceSettings()
            await instances.create_instance(box, caller, app_name, host, settings)
        answered = await _roll_out(box, caller, app, await _find_release(box, app, shipped.version))
        rows = [instances.row(box, instance) for instance in answered]
    if any(row.version != shipped.version for row in rows):
        raise Conflict(f"another version of {app_name} was promoted during this deploy")
    return Deployment(release=shipped, answered=rows)


async def _roll_out(box: Context, caller: Caller, app: App, release: Release) -> list[Instance]:
    """One instance goes first, and the release is promoted only once it has answered there."""
    everyone = await _instances_of(box, app)
    first = min(everyone, key=lambda instance: instance.is_down, default=None)
    if first is None or first.declared.release in (None, release):
        await promote(box, caller, app.name, release.version)
    else:
        if not first.current_failure:
            # So that its visitors are served meanwhile, and do not wait on an unproven release.
            with suppress(WakeFailed):
                await box.activator.confirm(first.record.id, "deploy")
        with box.activator.trial(first, release):
            try:
                await box.activator.confirm(first.record.id, "deploy")
            except WakeFailed as error:
                error.hint = f"{app.name} stays on version {first.declared.version}"
                raise
            await promote(box, caller, app.name, release.version)

    chosen = [one for one in everyone if one is first or not (one.is_down or one.closed)]
    await asyncio.gather(*(box.activator.confirm(one.record.id, "deploy") for one in chosen))
    return chosen


async def _instances_of(box: Context, app: App) -> list[Instance]:
    declared = await load_all(box.catalog, keys.instance(app.id), InstanceRecord)
    live = (box.activator.instances.get(stored.record.id) for stored in declared)
    return [instance for instance in live if instance and not instance.closed]


async def _find_release(box: Context, app: App, version: str) -> Release:
    if stored := await named(box, keys.version_name(app.id, version), Release):
        return stored.record
    raise NotFound(f"{app.name} has no version {version!r}", "ship it first")


def _row(app: App, release: Release) -> ReleaseRow:
    return ReleaseRow(
        app=app.name,
        version=release.version,
        sha256=release.sha256,
        size=release.size,
        created_at=format_time(release.created_at),
    )
