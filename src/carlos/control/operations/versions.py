"""Which release each of an app's instances runs, and how it has fared there."""

from pydantic import BaseModel

from carlos.control.context import Context, here, ids_of
from carlos.control.remote_calls import at_their_owners
from carlos.engine.instance import Instance
from carlos.model.records import App


class InstanceVersion(BaseModel):
    id: str
    runs: str | None  # the release that it serves, or would if it woke
    answered: str | None  # the release that last answered there
    failed: str | None  # the release that it is to change to, and could not migrate to or start
    reason: str | None
    is_down: bool  # it cannot start what it runs


async def of_instances(box: Context, app: App) -> list[InstanceVersion] | None:
    """None in a rolling upgrade, because an older box cannot tell."""
    if box.instances.effects.has_older_box:
        return None
    return await _of_own(box, ids_of(box, app))


@at_their_owners
async def _of_own(box: Context, ids: list[str]) -> list[InstanceVersion]:
    return [_of(instance) for instance in here(box, ids)]


def _of(instance: Instance) -> InstanceVersion:
    state, declared = instance.state, instance.declared
    running, answered = state.serving.spec if state.serving else state.spec, state.last_good.release
    failure = state.current_failure
    cannot_start = bool(failure and not (failure.crash or failure.blames_data))
    is_changing = not (state.trial or declared.has_release(answered))
    trouble = state.trouble if is_changing and (state.is_set_back or cannot_start) else None
    return InstanceVersion(
        id=instance.record.id,
        runs=running.app.release_id if running else None,
        answered=answered.id if answered else None,
        failed=declared.app.release_id if trouble else None,
        reason=str(trouble) if trouble else None,
        is_down=cannot_start and not state.serving,
    )
