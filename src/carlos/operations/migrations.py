"""Which `release:` lines an app's instances may still have to run, as its release changes."""

from carlos.catalog import keys, load
from carlos.core.records import App, InstanceRecord, PastMigration, Release, Standing
from carlos.operations.context import Context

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
        standings = await _standings(box, app)
        if not _has_only_failed(stored.record, [standing for _, standing in standings]):
            past = [*past, PastMigration(release=stored.record, replaced_at=box.clock.utc())]
        while len(past) > _KEPT_FOR_SNAPSHOTS and not any(
            _may_owe(*pair, past[0]) for pair in standings
        ):
            past = past[1:]
    # A later release's run of the same line stands for the earlier one's.
    return past[:-1] if past and past[-1].release.migration == successor.migration else past


async def _standings(box: Context, app: App) -> list[tuple[InstanceRecord, Standing]]:
    found = []
    for record in box.declared.living(app.id):
        stored = await load(box.catalog, keys.standing(record.id), Standing)
        found.append((record, stored.record if stored else Standing()))
    return found


def _has_only_failed(release: Release, standings: list[Standing]) -> bool:
    """Such a line is not owed: it would stand in the way of the release that corrects it."""
    ran = {standing.release.id for standing in standings if standing.release}
    return release.id not in ran and (not ran or any(standing.setback for standing in standings))


def _may_owe(record: InstanceRecord, standing: Standing, past: PastMigration) -> bool:
    is_behind = standing.release is None or standing.release.created_at < past.release.created_at
    return is_behind and record.created_at < past.replaced_at
