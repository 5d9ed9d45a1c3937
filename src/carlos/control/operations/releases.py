"""Releases: ship, list, promote and prune them, and track which migrations are still owed."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from pydantic import BaseModel

from carlos.base.files import new_id
from carlos.base.tasks import in_thread
from carlos.control.context import Caller, Context, Listing, amend, find_app, here, ids_of, named
from carlos.control.operations import project_settings, versions
from carlos.control.operations.apps import ensure_app
from carlos.control.remote_calls import at_their_owners
from carlos.db.catalog import keys
from carlos.db.catalog.interface import ABSENT, commit_all, load, load_all
from carlos.model import names
from carlos.model.errors import Conflict, NotFound
from carlos.model.procfile import unused_lines
from carlos.model.project_file import ProjectFile
from carlos.model.project_settings import applied
from carlos.model.records import (
    App,
    InstanceRecord,
    LastGood,
    Name,
    PastMigration,
    Plan,
    Release,
    Rollout,
)
from carlos.model.times import format_time
from carlos.runtime.releases.local import Upload

KEPT_RELEASES = 5  # so many of the newest, and so many to roll back to
_KEPT_FOR_SNAPSHOTS = 5  # even if every instance has run them


class ReleaseRow(BaseModel):
    app: str
    version: str
    kind: str
    current: bool
    sha256: str
    size: int
    created_at: str
    warnings: list[str]


class ListedRelease(ReleaseRow):
    # How many instances run it or would if they woke, and how many of those have yet to start on
    # it. Both are unknown in a rolling upgrade.
    instances: int | None
    pending: int | None
    pinned: list[str]  # hosts
    stopped: str | None  # why its rollout has stopped


def lock(box: Context, app: App) -> AbstractAsyncContextManager[None]:
    return box.local_releases.lock(app.id)


async def ship(
    box: Context, caller: Caller, app_name: str, path: Path, version: str | None
) -> ReleaseRow:
    """Store and build a release, and create its app if that is missing. Safe to repeat."""
    upload = await checked(app_name, path, version)
    file = await project_settings.read(box, upload)
    app = (await ensure_app(box, caller, app_name)).record
    async with lock(box, app):
        try:
            return row(app, await store_release(box, app, upload, version, file))
        finally:
            await prune(box, caller, app)


async def checked(app_name: str, path: Path, version: str | None) -> Upload:
    names.app_name(app_name)
    if version is not None:
        names.version_name(version)
    return await in_thread(Upload.checked, path)


async def store_release(
    box: Context, app: App, upload: Upload, version: str | None, file: ProjectFile
) -> Release:
    """Store and build an upload. The caller holds the app's lock, and prunes afterwards."""
    settings = project_settings.sealed(box, app, file)
    app = applied(app, settings)  # as the build must see it
    version = version or upload.sha256[:12]
    name_key = keys.version_name(app.id, version)
    existing = await named(box, name_key, Release)
    if existing and existing.record.sha256 != upload.sha256:
        raise Conflict(
            f"version {version!r} of {app.name} already has other content",
            "choose another --version",
        )
    if existing and not existing.record.has_stale_build(app):
        release = existing.record
    else:
        release = _new_release(box, app, upload, version).but(settings=settings)
    await box.local_releases.keep(upload, release)
    if upload.is_directory:
        earlier = [other.plan for other in await newest_first(box, app)]
        release = await box.runtime.build(app, release, earlier)
        if release.plan.but(scheduler=None) != Plan() and box.instances.effects.has_older_box:
            raise Conflict(
                "an older box of the fleet could not run this project as it is",
                "finish upgrading the boxes; see `carlos fleet list`",
            )
    if not (existing and existing.record.id == release.id):
        await box.local_releases.share(release)
        key = keys.release(app.id, release.id)
        # A version that is built again leads to the new build. The old one stays for a rollback.
        conditions = existing.unchanged if existing else {name_key: ABSENT}
        puts = {key: release, name_key: Name(key=key)}
        if not await box.catalog.commit(conditions=conditions, puts=puts):
            raise Conflict(
                f"version {version!r} was shipped through another box just now", "try again"
            )
    return release


async def list_releases(box: Context, caller: Caller, app_name: str) -> Listing[ListedRelease]:
    """An app's releases, newest first, each with how many instances run it."""
    app = (await find_app(box, caller, app_name)).record
    found, stop = await versions.of_instances(box, app), app.rollout_stop
    running = Counter(one.runs for one in found or ())
    pending = Counter(one.runs for one in found or () if one.answered != one.runs)
    pins = {one.host: one.pin.release.id for one in box.declared.living(app.id) if one.pin}
    rows = [
        ListedRelease(
            **dict(row(app, release)),
            instances=None if found is None else running[release.id],
            pending=None if found is None else pending[release.id],
            pinned=sorted(host for host, pinned in pins.items() if pinned == release.id),
            stopped=stop.reason if stop and stop.release_id == release.id else None,
        )
        for release in await newest_first(box, app)
    ]
    return Listing(items=rows)


async def promote(box: Context, caller: Caller, app_name: str, version: str) -> ReleaseRow:
    app = (await find_app(box, caller, app_name)).record
    release = await find_release(box, app, version)
    return row(await point_at(box, caller, app, release), release)


async def point_at(
    box: Context, caller: Caller, app: App, release: Release, *, going_back: bool = False
) -> App:
    stored = await find_app(box, caller, app.name)
    pointed = await promotion(box, stored.record, release, going_back=going_back)
    return await amend(box, stored, pointed)


async def promotion(
    box: Context, app: App, release: Release, *, going_back: bool
) -> Callable[[App], App]:
    """The change that points an app at a release, and gives it that release's settings.

    A rollback does not remember the release that it leaves, so a second rollback goes further back.
    """
    project_settings.require_room(box, app, release.settings)
    past = await past_migrations(box, app, release, going_back=going_back)
    rollout = None if going_back else await _rollout_of(box, app, release)

    def pointed(app: App) -> App:
        app = applied(app, release.settings)
        if app.release_id == release.id:
            return app.but(rollout=None) if app.rollout_stop else app
        trail = [*app.earlier_releases, *([] if going_back else [app.release_id])]
        earlier = [each for each in trail if each and each != release.id][-KEPT_RELEASES:]
        return app.but(
            release_id=release.id, earlier_releases=earlier, past_migrations=past, rollout=rollout
        )

    return pointed


async def _rollout_of(box: Context, app: App, release: Release) -> Rollout | None:
    """Whoever repeats a stopped rollout knows of its failures, so those do not count again."""
    if app.release_id in (None, release.id):
        return None
    last, stop = app.current_rollout, app.rollout_stop
    excused = {one.id for one in await versions.of_instances(box, app) or () if one.is_down}
    excused.update(stop.failed if stop and stop.release_id == release.id else ())
    return Rollout(
        release_id=release.id,
        began=box.clock.utc(),
        excused=sorted(excused),
        stopped_releases=last.stopped_releases if last and stop else [],
    )


async def prune(box: Context, caller: Caller, app: App) -> None:
    """Remove the releases that no instance could need. The caller holds the app's lock."""
    app = (await find_app(box, caller, app.name, even_if_deleting=True)).record
    releases = await newest_first(box, app)
    needed = {app.release_id, *app.earlier_releases, *(r.id for r in releases[:KEPT_RELEASES])}
    pins = [one.pin for one in box.declared.living(app.id) if one.pin]
    pins += app.rollout.stopped_releases if app.rollout else []
    needed.update(pin.release.id for pin in pins)
    needed.update(past.release.id for past in app.past_migrations)
    needed.update(past.release.id for pin in pins for past in pin.past_migrations)
    if any(release.id not in needed for release in releases):
        needed.update(await _in_use(box, ids_of(box, app)))
    kept_builds = {one.version: one for one in reversed(releases) if one.id in needed}
    for release in releases:
        if release.id not in needed:
            other = kept_builds.get(release.version)
            name = Name(key=keys.release(app.id, other.id)) if other else None
            gone = keys.release(app.id, release.id)
            await commit_all(
                box.catalog, {keys.version_name(app.id, release.version): name, gone: None}
            )
    await box.local_releases.keep_only(
        app.id, {release.id for release in releases if release.id in needed}
    )


@at_their_owners
async def _in_use(box: Context, instance_ids: list[str]) -> list[str]:
    used: set[str] = set()
    for instance in here(box, instance_ids):
        running = (app.spec.release for app in instance.processes.values())
        used.update(
            release.id for release in (instance.state.last_good.release, *running) if release
        )
    return list(used)


async def find_release(box: Context, app: App, version: str) -> Release:
    if stored := await named(box, keys.version_name(app.id, names.version_name(version)), Release):
        return stored.record
    raise NotFound(f"{app.name} has no version {version!r}", "see `carlos releases`, or ship it")


async def to_go_back_to(box: Context, app: App) -> Release:
    """The release before the app's. After a stopped rollout, the app is back on that already."""
    known = {release.id: release for release in await newest_first(box, app)}
    if app.release_id and app.rollout_stop:
        return known[app.release_id]
    if not app.earlier_releases:
        raise Conflict(f"{app.name} has no earlier version", "see `carlos releases`")
    return known[app.earlier_releases[-1]]


async def newest_first(box: Context, app: App) -> list[Release]:
    stored = await load_all(box.catalog, keys.release(app.id), Release)
    return [each.record for each in sorted(stored, key=lambda each: each.revision, reverse=True)]


def row(app: App, release: Release) -> ReleaseRow:
    return ReleaseRow(
        app=app.name,
        version=release.version,
        kind="directory" if release.is_directory else "executable",
        current=app.release_id == release.id,
        sha256=release.sha256,
        size=release.size,
        created_at=format_time(release.created_at),
        warnings=unused_lines(release.procfile or {}, release.plan.workers),
    )


def _new_release(box: Context, app: App, upload: Upload, version: str) -> Release:
    return Release(
        id=new_id(),
        created_at=box.clock.utc(),
        app_id=app.id,
        version=version,
        sha256=upload.sha256,
        size=upload.size,
        procfile={} if upload.is_directory else None,
        built_with=app.variables_digest if upload.is_directory else None,
    )


async def past_migrations(
    box: Context, app: App, successor: Release, *, going_back: bool
) -> list[PastMigration]:
    """The app's past migrations once `successor` has replaced its release."""
    past = app.past_migrations
    stored = await load(box.catalog, keys.release(app.id, app.release_id or ""), Release)
    is_newer = stored and stored.record.created_at < successor.created_at
    if (going_back or successor.id in app.earlier_releases) and not is_newer:
        return [each for each in past if each.release.created_at < successor.created_at]
    if stored and stored.record.migration not in (None, successor.migration):
        last_goods = await _last_goods(box, app)
        if not _has_only_failed(stored.record, [last_good for _, last_good in last_goods]):
            past = [*past, PastMigration(release=stored.record, replaced_at=box.clock.utc())]
        while len(past) > _KEPT_FOR_SNAPSHOTS and not any(
            _may_owe(*pair, past[0]) for pair in last_goods
        ):
            past = past[1:]
    # A later release's run of the same line stands for the earlier one's.
    return past[:-1] if past and past[-1].release.migration == successor.migration else past


async def _last_goods(box: Context, app: App) -> list[tuple[InstanceRecord, LastGood]]:
    found = []
    for record in box.declared.living(app.id):
        stored = await load(box.catalog, keys.last_good(record.id), LastGood)
        found.append((record, stored.record if stored else LastGood()))
    return found


def _has_only_failed(release: Release, last_goods: list[LastGood]) -> bool:
    """Whether a release never worked on any instance.

    Its `release:` line is then not owed, because it would block the release that corrects it.
    """
    ran = {last_good.release.id for last_good in last_goods if last_good.release}
    return release.id not in ran and (not ran or any(last_good.setback for last_good in last_goods))


def _may_owe(record: InstanceRecord, last_good: LastGood, past: PastMigration) -> bool:
    is_behind = last_good.release is None or last_good.release.created_at < past.release.created_at
    return (is_behind or record.pin is not None) and record.created_at < past.replaced_at
