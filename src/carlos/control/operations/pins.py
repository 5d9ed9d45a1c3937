"""Pins: a release for some instances alone, and the way back to their app's."""

from dataclasses import replace
from pathlib import Path

from carlos.base import progress
from carlos.control.context import Caller, Context, amend, find_app, find_instance
from carlos.control.operations import instances, project_settings, releases, rollouts
from carlos.control.operations.rollouts import Deployment
from carlos.control.remote_calls import at_its_owner
from carlos.model.errors import CarlosError, Conflict
from carlos.model.instance.messages import Confirm
from carlos.model.records import App, InstanceRecord, Pin, Release
from carlos.model.run_spec import RunSpec


async def deploy(
    box: Context, caller: Caller, app_name: str, path: Path, version: str | None, hosts: list[str]
) -> Deployment:
    """Ship a release, and pin these instances to it."""
    upload = await releases.checked(app_name, path, version)
    file = await project_settings.read(box, upload)
    app, chosen = await _chosen(box, caller, app_name, hosts)
    async with releases.lock(box, app):
        try:
            release = await releases.store_release(box, app, upload, version, file)
            app = (await find_app(box, caller, app_name)).record
            pin = await _pin(box, app, release, going_back=False)
            return await _change(box, caller, app, [(one, pin) for one in chosen], "deploy")
        finally:
            await releases.prune(box, caller, app)


async def roll_back(
    box: Context, caller: Caller, app_name: str, version: str | None, hosts: list[str]
) -> Deployment:
    """End these instances' pins. One that has none is pinned to the app's previous release."""
    async with releases.lock(box, (await find_app(box, caller, app_name)).record):
        app, chosen = await _chosen(box, caller, app_name, hosts)
        asked = await releases.find_release(box, app, version) if version is not None else None
        changes: list[tuple[InstanceRecord, Pin | None]] = []
        for record in chosen:
            release = asked or (None if record.pin else await releases.to_go_back_to(box, app))
            if release is None or release.id == app.release_id:
                changes.append((record, None))
            else:
                changes.append((record, await _pin(box, app, release, going_back=True)))
        return await _change(box, caller, app, changes, "rollback")


async def _chosen(
    box: Context, caller: Caller, app_name: str, hosts: list[str]
) -> tuple[App, list[InstanceRecord]]:
    if box.instances.effects.has_older_box:
        raise Conflict(
            "an older box of the fleet would run the app's release on every instance",
            "finish upgrading the boxes; see `carlos fleet list`",
        )
    app = (await find_app(box, caller, app_name)).record
    if app.release_id is None:
        raise Conflict(f"{app.name} has no release yet", "deploy it without --only first")
    found = [(await find_instance(box, caller, host, app_name))[1].record for host in hosts]
    chosen = {record.host: record for record in found}
    caller.remarks.extend(chosen)
    return app, list(chosen.values())


async def _pin(box: Context, app: App, release: Release, *, going_back: bool) -> Pin:
    project_settings.require_room(box, app, release.settings)
    if release.id == app.release_id:
        return Pin(release=release, past_migrations=app.past_migrations)
    past = await releases.past_migrations(box, app, release, going_back=going_back)
    return Pin(release=release, past_migrations=past)


async def _change(
    box: Context,
    caller: Caller,
    app: App,
    changes: list[tuple[InstanceRecord, Pin | None]],
    command: str,
) -> Deployment:
    """Change one instance after another, and stop at the first that fails."""
    done: list[Deployment] = []
    for record, pin in changes:
        try:
            done.append(await _change_one(box, record.id, caller, pin, command))
        except CarlosError as error:
            error.message = f"{record.host}: {error.message}"
            if len(changes) > 1:
                changed = ", ".join(each.host for each, _ in changes[: len(done)]) or "none"
                error.hint = "; ".join(filter(None, [error.hint, f"changed before it: {changed}"]))
            raise
    first, rows = done[0], [row for each in done for row in each.answered]
    caller.remarks.append(f"to {first.release.version}")
    return first.model_copy(update={"answered": rows, "pinned": rollouts.pinned(box, app)})


@at_its_owner
async def _change_one(
    box: Context, instance_id: str, caller: Caller, pin: Pin | None, command: str
) -> Deployment:
    """Start the release on an instance, and store its pin once that has answered."""
    instance = box.instances.find(instance_id)
    app, host = box.declared.apps[instance.record.app_id], instance.record.host
    before = instance.declared.app
    spec = box.declared.spec(instance.record.but(pin=pin))
    if spec.after(instance.state.last_good.release) is not spec and spec.release:
        # It has answered on a release whose rollout has stopped, and only a pin takes it off that.
        pin = Pin(release=spec.release, past_migrations=spec.app.past_migrations)
    release = spec.release
    assert release is not None

    def changed(declared: RunSpec) -> RunSpec:
        return replace(spec, instance=declared.instance.but(pin=pin))

    async def commit() -> None:
        _, stored = await find_instance(box, caller, host, app.name)
        await amend(box, stored, lambda record: record.but(pin=pin))

    missing = await rollouts.provide_files(box, [instance_id], spec.app, release)
    if release.is_static:
        await commit()
        await instance.ask(Confirm(command))
    else:
        progress.tell({"step": f"starting version {release.version} on {host}"})
        await rollouts.try_release(instance, changed, commit, command, "it")
    rows = [instances.row(box, instance)]
    return await rollouts.outcome(box, before, app, release, instance, rows, missing)
