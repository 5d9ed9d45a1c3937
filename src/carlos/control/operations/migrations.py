"""Which `release:` lines an app's instances may still have to run, as its release changes."""

from carlos.control.context import Context
from carlos.db.catalog import keys
from carlos.db.catalog.interface import load
from carlos.model.records import App, InstanceRecord, LastGood, PastMigration, Release

_KEPT_FOR_SNAPSHOTS = 5  # even if every instance has run them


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
    return is_behind and record.created_at < past.replaced_at
