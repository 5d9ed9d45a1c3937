"""Deploy, rollback and restart: changes that wait until running instances have taken them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from heapq import nsmallest
from pathlib import Path

from pydantic import BaseModel

from carlos.base import progress
from carlos.base.process.server import Server
from carlos.base.tasks import all_of, in_thread
from carlos.control.context import Caller, Context, Listing, amend, find_app, here, ids_of, named
from carlos.control.operations import instances, project_settings, releases, rollout_stops
from carlos.control.operations.apps import ensure_app, forget_templates
from carlos.control.operations.configuring import find_scope
from carlos.control.operations.forecasts import of_background_work
from carlos.control.remote_calls import at_its_owner, at_their_owners
from carlos.db.catalog import keys
from carlos.db.catalog.interface import load
from carlos.edge.folders import real_folder
from carlos.engine.instance import Instance
from carlos.model import names
from carlos.model.errors import BadInput, CarlosError, Closed, Conflict, WakeFailed
from carlos.model.instance.messages import Confirm, Try
from carlos.model.lifecycle import COMMAND
from carlos.model.project_settings import applied, changes
from carlos.model.records import App, InstanceRecord, Release
from carlos.model.run_spec import RunSpec

_NONE = ""  # in place of an instance's id; such work stays on this box


class Deployment(BaseModel):
    release: releases.ReleaseRow
    answered: list[instances.InstanceRow]
    status: int | None  # of the first instance's answer to its readiness probe
    warnings: list[str]
    changes: list[str] = []  # of settings, by the release's carlos.toml
    pinned: dict[str, str] = {}  # the version of each of the app's pinned instances, by host


class Promoted(releases.ReleaseRow):
    changes: list[str]
    unpinned: list[str]
    pinned: dict[str, str]


async def deploy(
    box: Context,
    caller: Caller,
    app_name: str,
    path: Path,
    *,
    version: str | None,
    host: str | None,
    create_instance: bool,
) -> Deployment:
    upload = await releases.checked(app_name, path, version)
    file = await project_settings.read(box, upload)
    before = await named(box, keys.app_name(caller.account.id, app_name), App)
    if host is not None:
        existing = box.declared.living(before.record.id) if before else []
        is_callers = before and caller.may_see(before.record.account_id, before.record.id)
        _require_sole_host(names.host_name(host), existing if is_callers else [], create_instance)
    host = names.host_name(f"{app_name}.{box.site.domain}" if host is None else host)
    create_instance = create_instance and not (before and ids_of(box, before.record))
    if create_instance:
        await instances.own_instance_at(box, caller, before.record if before else None, host)

    app = (await ensure_app(box, caller, app_name)).record
    async with releases.lock(box, app):
        try:
            release = await releases.store_release(box, app, upload, version, file)
            if create_instance:
                settings = instances.InstanceSettings()
                await instances.create_instance(box, caller, app_name, host, settings)
            return await _roll_out(box, caller, app, release, "deploy")
        finally:
            await releases.prune(box, caller, app)


def _require_sole_host(host: str, existing: list[InstanceRecord], create_instance: bool) -> None:
    """Refuse a --host that seems to choose among instances, since a release goes to all."""
    if others := [record.host for record in existing if host not in record.hosts]:
        more = f" and {len(others) - 1:,} more" * (len(others) > 1)
        raise Conflict(
            f"--host names an app's first instance, and this deploy would reach {others[0]}{more}",
            "nothing was shipped; for a separate copy choose another --app, or leave out --host "
            "to deploy to all",
        )
    if not create_instance:
        raise BadInput("--host means nothing with --no-instance")


async def promote(box: Context, caller: Caller, app_name: str, version: str) -> Promoted:
    before = (await find_app(box, caller, app_name)).record
    release = await releases.find_release(box, before, version)
    row = await releases.promote(box, caller, app_name, version)
    row.warnings += project_settings.warnings(box, before, release)
    # A copy that expires is a preview, and may be that of another branch.
    unpinned = await _end_pins(
        box, before, lambda record: record.expires_at is None or _is_pinned_to(record, release)
    )
    await _forget_unused_templates(box, before, release)
    return Promoted(
        **dict(row),
        changes=changes(before, applied(before, release.settings)),
        unpinned=unpinned,
        pinned=pinned(box, before),
    )


def pinned(box: Context, app: App) -> dict[str, str]:
    records = sorted(box.declared.living(app.id), key=lambda record: record.host)
    return {record.host: record.pin.release.version for record in records if record.pin}


def _is_pinned_to(record: InstanceRecord, release: Release) -> bool:
    return record.pin is not None and record.pin.release.id == release.id


async def _end_pins(box: Context, app: App, ends: Callable[[InstanceRecord], bool]) -> list[str]:
    """Give the app's release to some of its pinned instances, and return their hosts."""

    async def unpin(record: InstanceRecord) -> None:
        stored = await load(box.catalog, keys.instance(app.id, record.id), InstanceRecord)
        if stored and not stored.record.deletion:
            await amend(box, stored, lambda old: old.but(pin=None))

    chosen = [record for record in box.declared.living(app.id) if record.pin and ends(record)]
    await all_of(map(unpin, chosen))
    return sorted(record.host for record in chosen)


def _reached_by(box: Context, app: App, release: Release) -> list[str]:
    """The ids of the instances that a rollout changes: all that are not pinned to another."""
    records = box.declared.living(app.id)
    return [one.id for one in records if one.pin is None or _is_pinned_to(one, release)]


async def _forget_unused_templates(box: Context, before: App, release: Release) -> None:
    if before.warm and not applied(before, release.settings).warm:
        await forget_templates(box, before.id)


async def roll_back(box: Context, caller: Caller, app_name: str, version: str | None) -> Deployment:
    async with releases.lock(box, (await find_app(box, caller, app_name)).record):
        app = (await find_app(box, caller, app_name)).record
        if version is not None:
            release = await releases.find_release(box, app, version)
        else:
            release = await releases.to_go_back_to(box, app)
        return await _roll_out(box, caller, app, release, "rollback")


async def restart(
    box: Context, caller: Caller, app_name: str, host: str | None
) -> Listing[instances.InstanceRow]:
    """Replace the processes of awake instances, and return those. A sleeper has none."""
    scope, chosen = await find_scope(box, caller, app_name, host)
    chosen = await running_or_failed(box, chosen)
    await amend(box, scope, lambda old: old.but(restarts=old.restarts + 1))
    return Listing(items=await see_through(box, chosen, "restart"))


@at_their_owners
async def running(box: Context, ids: list[str]) -> list[str]:
    return [one.record.id for one in here(box, ids) if not one.state.is_asleep]


@at_their_owners
async def running_or_failed(box: Context, ids: list[str]) -> list[str]:
    states = (one.state for one in here(box, ids))
    return [state.record.id for state in states if not state.is_asleep or state.current_failure]


@at_their_owners
async def see_through(
    box: Context, instance_ids: list[str], command: str
) -> list[instances.InstanceRow]:
    """Wait until each instance has answered as it is now declared.

    The first failure is raised once all have ended.
    """

    async def confirm(instance: Instance) -> WakeFailed | None:
        try:
            with suppress(Closed):
                await instance.ask(Confirm(command))
        except WakeFailed as error:
            error.message = f"{instance.record.host}: {error.message}"
            return error
        return None

    chosen = here(box, instance_ids)
    failures = [error for error in await asyncio.gather(*map(confirm, chosen)) if error]
    if failures:
        failures[0].hint = f"{len(failures)} of the instances could not take the {command}"
        raise failures[0]
    return [instances.row(box, one) for one in chosen if not one.is_closed]


async def _roll_out(
    box: Context, caller: Caller, app: App, release: Release, command: str
) -> Deployment:
    """Roll a release out from the owner of the app's first instance.

    All of an app's rollouts go through that box, so that they happen one at a time.
    """
    caller.remarks.append(f"to {release.version}")
    return await _in_turn(box, min(ids_of(box, app), default=_NONE), caller, app, release, command)


@at_its_owner
async def _in_turn(
    box: Context, _: str, caller: Caller, app: App, release: Release, command: str
) -> Deployment:
    """Take the app's rollout lock, and choose the instance that goes first."""
    async with box.local_releases.lock(f"rollouts of {app.id}"):
        ranks = await _best_to_go_first(box, _reached_by(box, app, release))
        _rank, first = min(ranks, default=((), _NONE))
        return await _one_and_then_all(box, first, caller, app, release, command)


@at_their_owners
async def _best_to_go_first(box: Context, ids: list[str]) -> list[tuple[tuple[bool, ...], str]]:
    return nsmallest(1, ((_unsuited_to_go_first(one), one.record.id) for one in here(box, ids)))


@at_its_owner
async def _one_and_then_all(
    box: Context, first_id: str, caller: Caller, app: App, release: Release, command: str
) -> Deployment:
    """Start a release on one instance, promote it once it has answered, then change the rest."""
    everyone = _reached_by(box, app, release)
    before = (await find_app(box, caller, app.name)).record
    first = None if first_id == _NONE else box.instances.find(first_id)
    at_once = everyone if release.is_static else [first_id]  # these change even if they sleep
    after = applied(before, release.settings)
    missing = await provide_files(box, at_once, after, release)
    if first and not release.is_static:
        progress.tell({"step": f"starting version {release.version} on {first.record.host}"})
    is_current = before.release_id == release.id and after == before
    if first is None or first.declared.release is None or release.is_static or is_current:
        await releases.point_at(box, caller, app, release, going_back=command == "rollback")
        if first:
            await first.ask(Confirm(command))
    else:
        await _try_and_promote(box, first, caller, release, command)
    app = (await find_app(box, caller, app.name)).record
    await _end_pins(box, app, lambda record: _is_pinned_to(record, release))
    others = [id for id in everyone if id != first_id]
    try:
        changing = others if release.is_static else await running(box, others)
        rows = await see_through(box, changing, command)
    except CarlosError as error:
        stop = await rollout_stops.stop_if_failing(box, app.id)
        if stop and stop.release_id == release.id:
            error.message, error.hint = stop.reason, "see `carlos releases`"
        else:
            error.hint += f", but version {release.version} is promoted and serves on the rest"
        raise
    if first and not first.is_closed:
        rows.insert(0, instances.row(box, first))
    if any(row.version != release.version for row in rows):
        if stop := (await find_app(box, caller, app.name)).record.rollout_stop:
            raise Conflict(stop.reason, "see `carlos releases`")
        raise Conflict(f"another version of {app.name} was promoted during this {command}")
    await _forget_unused_templates(box, before, release)
    return await outcome(box, before, app, release, first, rows, missing)


async def outcome(
    box: Context,
    before: App,
    app: App,
    release: Release,
    first: Instance | None,
    rows: list[instances.InstanceRow],
    missing: list[str],
) -> Deployment:
    """What to tell of a release that has answered, with `first` on this box."""
    shipped = releases.row(app, release)
    server = first.serving.server if first and first.serving else None
    warnings = [*shipped.warnings, *project_settings.warnings(box, app, release), *missing]
    warnings += await of_background_work(box, app, release)
    return Deployment(
        release=shipped,
        answered=rows,
        status=server.last_probe if server else None,
        warnings=warnings + (await _exposures(server) if server else []),
        changes=changes(before, applied(before, release.settings)),
        pinned=pinned(box, app),
    )


async def provide_files(box: Context, ids: list[str], app: App, release: Release) -> list[str]:
    """Build a release wherever its files will be served. Returns what a member should know."""
    return sorted(set(await _provide_files(box, ids, app, release))) if release.static else []


@at_their_owners
async def _provide_files(box: Context, _: list[str], app: App, release: Release) -> list[str]:
    await box.runtime.provide(app, release)
    root = str(box.layout.build(app.id, release.id).code)
    return [
        f"nothing is served at {prefix}, as {folder!r} is not a folder of the built release"
        for prefix, folder in release.static.items()
        if not await in_thread(real_folder, root, folder)
    ]


async def _try_and_promote(
    box: Context, first: Instance, caller: Caller, release: Release, command: str
) -> None:
    app = (await find_app(box, caller, first.declared.app.name)).record
    pointed = await releases.promotion(box, app, release, going_back=command == "rollback")

    def promoted(declared: RunSpec) -> RunSpec:
        return RunSpec(pointed(declared.app), declared.instance, release)

    async def commit() -> None:
        await amend(box, await find_app(box, caller, app.name), pointed)

    await try_release(first, promoted, commit, command, app.name)


async def try_release(
    first: Instance,
    change: Callable[[RunSpec], RunSpec],
    commit: Callable[[], Awaitable[object]],
    command: str,
    whose: str,
) -> None:
    if first.state.is_asleep and not (first.state.current_failure or _has_yet_to_migrate(first)):
        # Wake it first, so that its visitors do not wait for an unproven release.
        with suppress(WakeFailed):
            (await first.enter(COMMAND, command)).leave()
    try:
        await try_on(first, change, commit, command)
    except WakeFailed as error:
        error.hint = f"{whose} stays on version {first.declared.version}"
        raise


async def try_on(
    instance: Instance,
    change: Callable[[RunSpec], RunSpec],
    commit: Callable[[], Awaitable[object]],
    command: str,
) -> None:
    """Run a change on one instance, and commit it if that answers. Raises WakeFailed.

    Nothing is stored before that, so a crash of the box undoes the change.
    """
    async with instance.holding(Try(change, command)):
        await commit()
    await instance.ask(Confirm(command))


def _unsuited_to_go_first(instance: Instance) -> tuple[bool, ...]:
    if not instance.record.gets_apps_secrets:  # a sound release may fail there for want of them
        return (True,) * 4
    return (
        instance.state.is_asleep,
        bool(instance.state.current_failure),
        _has_yet_to_migrate(instance),
    )


def _has_yet_to_migrate(instance: Instance) -> bool:
    """Whether an instance has not yet migrated to the current release, which may be a bad one."""
    declared = instance.declared
    has_line = bool(declared.release and declared.release.migration)
    return has_line and not declared.has_release(instance.state.last_good.release)


async def _exposures(server: Server) -> list[str]:
    return [
        f"the app listens on {listener.address}, which is more than loopback: other machines can "
        "reach it without passing the box; bind 127.0.0.1:$PORT or $CARLOS_SOCKET"
        for listener in await server.process.listeners()
        if listener.exposed
    ]
