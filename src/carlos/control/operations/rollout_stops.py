"""Stops a rollout on which several instances have failed.

The app goes back to its previous release, so sleepers and new instances get that. Those that have
answered on the new one keep it: see `RunSpec.after`. Sleepers may fail days after a deploy, so each
box looks again whenever one of its own instances has trouble.
"""

from typing import NoReturn

from carlos.base.tasks import Wakeup, repeat
from carlos.control.context import Context
from carlos.control.operations import releases, versions
from carlos.control.operations.versions import InstanceVersion
from carlos.control.remote_calls import at_its_owner
from carlos.db.catalog import keys
from carlos.db.catalog.interface import load
from carlos.db.journal.journal import Event, EventKind
from carlos.model.records import App, Pin, Release, Rollout, RolloutStop

FAILURES_TO_STOP = 3
SHARE_TO_STOP = 1 / 20  # of those that have tried, because among thousands a few always fail
_NEWS = "rollout stopped"


class Watcher:
    def __init__(self, box: Context) -> None:
        self._box = box
        self._troubled: set[str] = set()  # apps
        self._wakeup = Wakeup()

    def hear(self, event: Event) -> None:
        if event.kind != EventKind.TROUBLE:
            return
        instance = self._box.instances.living.get(event.instance_id)
        if instance and not instance.declared.has_release(instance.state.last_good.release):
            self._troubled.add(instance.record.app_id)
            self._wakeup.set()

    async def run(self) -> NoReturn:
        await repeat(self._step, self._wakeup, "watching rollouts")

    async def _step(self) -> None:
        while self._troubled:
            app_id = self._troubled.pop()
            try:
                await stop_if_failing(self._box, app_id)
            except Exception:
                self._troubled.add(app_id)
                raise


async def stop_if_failing(box: Context, app_id: str) -> RolloutStop | None:
    """Stop an app's rollout if it should be. Returns the stop, also one that was made earlier."""
    while stored := await load(box.catalog, keys.app(app_id), App):
        app, rollout = stored.record, stored.record.current_rollout
        if rollout is None or rollout.stop or app.deletion or not app.earlier_releases:
            return app.rollout_stop
        found = await versions.of_instances(box, app) or []
        failed = [one for one in found if _counts(box, rollout, one)]
        tried = len(failed) + sum(one.answered == app.release_id for one in found)
        if len(failed) < max(FAILURES_TO_STOP, tried * SHARE_TO_STOP):
            return None
        stopped = await _stopped(box, app, rollout, failed, tried)
        if await box.catalog.commit(conditions=stored.unchanged, puts={stored.key: stopped}):
            assert stopped.rollout_stop is not None
            await _tell(box, failed[0].id, stopped.rollout_stop.reason)
    return None


def _counts(box: Context, rollout: Rollout, one: InstanceVersion) -> bool:
    """An instance that was made since, and has never started, may be at fault itself."""
    if one.failed != rollout.release_id or one.id in rollout.excused:
        return False
    record = box.declared.instances.get(one.id)
    return record is not None and bool(one.answered or record.created_at <= rollout.began)


async def _stopped(
    box: Context, app: App, rollout: Rollout, failed: list[InstanceVersion], tried: int
) -> App:
    known: dict[str, Release] = {one.id: one for one in await releases.newest_first(box, app)}
    release, previous = known[rollout.release_id], known[app.earlier_releases[-1]]
    first = box.declared.instances.get(failed[0].id)
    stop = RolloutStop(
        release_id=release.id,
        at=box.clock.utc(),
        reason=f"the rollout of version {release.version} has stopped, as it failed on "
        f"{len(failed):,} of the {tried:,} instances that tried it, and the rest stay on "
        f"{previous.version} ({first.host if first else 'one'}: {failed[0].reason})",
        failed=[*rollout.excused, *(one.id for one in failed)],
    )
    pins = [pin for pin in rollout.stopped_releases if pin.release.id != release.id]
    pins.append(Pin(release=release, past_migrations=app.past_migrations))
    going_back = await releases.promotion(box, app, previous, going_back=True)
    return going_back(app).but(
        generation=app.generation + 1,
        rollout=rollout.but(
            release_id=previous.id, stop=stop, stopped_releases=pins[-releases.KEPT_RELEASES :]
        ),
    )


@at_its_owner
async def _tell(box: Context, instance_id: str, reason: str) -> None:
    """Write the news to a failed instance's log, from where it reaches the app's webhook."""
    if instance := box.instances.living.get(instance_id):
        instance.log(EventKind.TROUBLE, message=reason, news=_NEWS)
