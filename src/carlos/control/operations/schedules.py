"""Schedules: set, list, remove and run."""

from collections.abc import Mapping

from pydantic import BaseModel

from carlos.control.context import (
    Caller,
    Context,
    Listing,
    amend,
    find_app,
    find_instance,
    here,
    ids_of,
    is_static,
)
from carlos.control.remote_calls import at_their_owners
from carlos.db.catalog import keys
from carlos.db.catalog.interface import Stored, load_all
from carlos.model import names
from carlos.model.errors import BadInput, Conflict, NotFound
from carlos.model.records import App, InstanceRecord, Schedule
from carlos.model.schedules import MAX_SCHEDULES, Cron
from carlos.model.timers import Kind, Timer
from carlos.model.times import format_optional_time, parse_duration


class ScheduleSettings(BaseModel, extra="forbid"):
    path: str | None = None
    command: str | None = None
    env: dict[str, str] | None = None  # None keeps those that the command has
    every: str | None = None
    cron: str | None = None
    tz: str | None = None


class TimerRow(BaseModel):
    name: str
    host: str
    app: str
    kind: Kind
    when: str
    path: str
    command: str | None = None
    next_at: str | None
    last_at: str | None
    last_status: str | None
    last_code: int | None
    last_detail: str
    skipped: int
    holds_awake: bool
    window_seconds: float
    paused: bool = False


class RecordedSchedule(BaseModel):
    name: str
    when: str
    path: str
    command: str | None
    variables: list[str] = []  # the names of those that only this command gets
    timers: list[TimerRow]
    paused: bool = False
    static: bool = False  # the app is a static site, which gets no ticks


class ScheduleSet(BaseModel, extra="forbid"):
    schedules: dict[str, ScheduleSettings]


class ImportedSchedule(BaseModel):
    name: str
    when: str
    action: str
    replaces: str | None


async def set_schedule(
    box: Context, caller: Caller, app_name: str, name: str, settings: ScheduleSettings
) -> RecordedSchedule:
    names.timer_name(name)
    schedule = parse_schedule(settings, box.clock.utc())
    caller.remarks.append(str(schedule.rhythm("")))
    stored = await find_app(box, caller, app_name)
    if schedule.command and settings.env is None and (old := stored.record.schedules.get(name)):
        schedule = schedule.but(env=old.env)
    app = await _declare(box, stored, {name: schedule})
    rows = await _rows(box, ids_of(box, app), app.name, name)
    return RecordedSchedule(
        name=name,
        when=str(schedule.rhythm("")),
        path=schedule.path,
        command=schedule.command,
        variables=list(schedule.env),
        timers=rows,
        paused=name in app.paused,
        static=is_static(box, app),
    )


async def set_schedules(
    box: Context, caller: Caller, app_name: str, given: ScheduleSet
) -> Listing[ImportedSchedule]:
    """Set all of these schedules, or none."""
    now, stored = box.clock.utc(), await find_app(box, caller, app_name)
    new = {
        names.timer_name(name): parse_schedule(one, now) for name, one in given.schedules.items()
    }
    await _declare(box, stored, new)
    old = {name: one for name, one in stored.record.schedules.items() if one != new.get(name)}
    rows = [
        ImportedSchedule(
            name=name,
            when=str(one.rhythm("")),
            action=one.action,
            replaces=f"{old[name].action}, {old[name].rhythm('')}" if name in old else None,
        )
        for name, one in new.items()
    ]
    return Listing(items=rows)


async def remove_schedule(box: Context, caller: Caller, app_name: str, name: str) -> None:
    stored = await _app_with_schedule(box, caller, app_name, name)
    if name not in stored.record.schedules:
        raise Conflict(
            f"{name} is in the carlos.toml of a release that only some instances run",
            f"deploy to them without it, or run `carlos schedule pause --name {name}`",
        )
    await amend(
        box,
        stored,
        lambda app: app.with_schedules({n: s for n, s in app.schedules.items() if n != name}),
    )


async def set_paused(
    box: Context, caller: Caller, app_name: str, name: str, *, paused: bool
) -> None:
    """Stop or resume a schedule's ticks. Those that it misses meanwhile are not made up."""
    stored = await _app_with_schedule(box, caller, app_name, name)
    if paused and box.instances.effects.has_older_box:
        raise Conflict(
            "an older box of the fleet would go on delivering its ticks",
            "finish upgrading the boxes; see `carlos fleet list`",
        )

    def changed(app: App) -> App:
        wanted = {*app.paused, name} if paused else {*app.paused} - {name}
        return app.but(paused=sorted(wanted & _names_of_schedules(box, app)))

    await amend(box, stored, changed)


async def request_run(
    box: Context, caller: Caller, app_name: str, name: str, host: str | None
) -> Listing[str]:
    """Make a schedule due now. Returns the hosts on which it is due."""
    app = (await _app_with_schedule(box, caller, app_name, name)).record
    if is_static(box, app):
        raise Conflict(f"{app.name} is a static site, which gets no ticks")
    if name in app.paused:
        raise Conflict(f"{name} is paused", f"run `carlos schedule resume --name {name}` first")
    if host is None:
        instances = await load_all(box.catalog, keys.instance(app.id), InstanceRecord)
    else:
        instances = [(await find_instance(box, caller, host, app_name))[1]]
    living = [stored.record for stored in instances if not stored.record.deletion]
    if not living:
        raise Conflict(f"{app.name} has no instance to run it on", "see `carlos instances create`")
    if not (living := [record for record in living if record.gets_timers]):
        raise Conflict(
            f"{host or 'each instance'} is a copy that gets no ticks",
            "make another with --with-schedules",
        )
    if not (due := set(await _request_runs(box, [instance.id for instance in living], name))):
        raise Conflict(
            f"{host or 'each instance'} runs a release that lacks {name}", "see `carlos releases`"
        )
    return Listing(items=[instance.host for instance in living if instance.id in due])


async def list_timers(
    box: Context, caller: Caller, app_name: str, after: str, limit: int
) -> Listing[TimerRow]:
    """One page of an app's timers, which holds those of `limit` instances."""
    app = (await find_app(box, caller, app_name)).record
    prefix = keys.instance(app.id)
    page = await box.catalog.page(prefix, after=prefix + after, limit=limit)
    rows = await _with_paused(box, app, [e.key.removeprefix(prefix) for e in page.entries])
    return Listing(items=rows, next=page.cursor(prefix))


async def timers_at(box: Context, caller: Caller, host: str) -> list[TimerRow]:
    """An instance's schedules, followed by its earliest one-shots."""
    app, instance = await find_instance(box, caller, host)
    rows = await _with_paused(box, app, [instance.record.id])
    rows.sort(key=lambda row: (row.kind == "once", row.kind == "once" and row.next_at, row.name))
    return rows[: 2 * MAX_SCHEDULES]


def parse_schedule(settings: ScheduleSettings, now: float) -> Schedule:
    if settings.command is not None and settings.path is None:
        command = names.command_line(settings.command)
        schedule = Schedule(command=command, env=names.environment(settings.env or {}))
    elif settings.path is not None and settings.command is None and not settings.env:
        schedule = Schedule(path=names.request_path(settings.path))
    else:
        raise BadInput("a schedule takes exactly one of --path and --command")
    if settings.cron is not None and settings.every is None:
        cron = Cron.parse(settings.cron, settings.tz, now)
        return schedule.but(cron=cron.line, tz=cron.zone)
    if settings.every is None or settings.cron is not None:
        raise BadInput("a schedule takes exactly one of --every and --cron")
    if settings.tz is not None:
        raise BadInput(f"--tz {settings.tz!r} means nothing to --every", "use it with --cron")
    return schedule.but(every=parse_duration(settings.every))


def require_every_box_to_run(box: Context, schedules: Mapping[str, Schedule]) -> None:
    if any(one.command for one in schedules.values()) and box.instances.effects.has_older_box:
        raise Conflict(
            "an older box of the fleet could not run a schedule's command",
            "finish upgrading the boxes; see `carlos fleet list`",
        )


def require_room(app: App, schedules: dict[str, Schedule]) -> None:
    if len(app.schedules | schedules) > MAX_SCHEDULES:
        has = f"{app.name} already has {len(app.schedules)} schedules"
        raise Conflict(f"{has}, and the most is {MAX_SCHEDULES}", "remove one first")


async def _with_paused(box: Context, app: App, instance_ids: list[str]) -> list[TimerRow]:
    """The rows of these instances' timers, and of the schedules that are paused and have none."""
    rows = await _rows(box, instance_ids, app.name, None)
    return rows + await _paused_rows(box, instance_ids) if app.paused else rows


@at_their_owners
async def _paused_rows(box: Context, instance_ids: list[str]) -> list[TimerRow]:
    rows = []
    for instance in here(box, instance_ids):
        app, record = instance.declared.app, instance.record
        for name in app.paused if record.gets_timers and not instance.declared.is_static else ():
            if schedule := app.schedules.get(name):
                timer = Timer(instance_id=record.id, host=record.host, name=name, schedule=schedule)
                rows.append(_row(box, app.name, timer).model_copy(update={"paused": True}))
    return rows


async def _declare(box: Context, stored: Stored[App], schedules: dict[str, Schedule]) -> App:
    require_every_box_to_run(box, schedules)

    def with_them(app: App) -> App:
        require_room(app, schedules)
        # Merged, so that the fields of a newer version stay.
        merged = {n: app.schedules.get(n, one).but(**dict(one)) for n, one in schedules.items()}
        return app.but(schedules=app.schedules | merged)

    return await amend(box, stored, with_them)


async def _app_with_schedule(box: Context, caller: Caller, app_name: str, name: str) -> Stored[App]:
    stored = await find_app(box, caller, app_name)
    if names.timer_name(name) not in _names_of_schedules(box, stored.record):
        raise NotFound(f"{app_name} has no schedule named {name!r}", "see `carlos schedule ls`")
    return stored


def _names_of_schedules(box: Context, app: App) -> set[str]:
    """An app's own, and those of the releases that some of its instances run in its place."""
    pins = [record.pin for record in box.declared.living(app.id) if record.pin]
    pins += app.rollout.stopped_releases if app.rollout and app.rollout_stop else []
    return set(app.schedules).union(*(pin.release.settings.schedules for pin in pins))


@at_their_owners
async def _request_runs(box: Context, instance_ids: list[str], name: str) -> list[str]:
    """Returns the instances that have the schedule, as one on another release may not."""
    due = []
    for instance_id in instance_ids:
        instance = box.instances.living.get(instance_id)
        if instance is None or name in instance.declared.schedules:
            await box.timers.request_run(instance_id, name)
            due.append(instance_id)
    return due


@at_their_owners
async def _rows(
    box: Context, instance_ids: list[str], app: str, schedule: str | None
) -> list[TimerRow]:
    """The timers' rows from their owners, because in a fleet the catalog's may be a minute old."""
    timers = await box.registry.timers_of(*instance_ids)
    wanted = (t for t in timers if schedule is None or (t.kind, t.name) == ("schedule", schedule))
    return [_row(box, app, timer) for timer in wanted]


def _row(box: Context, app: str, timer: Timer) -> TimerRow:
    return TimerRow(
        name=timer.name,
        host=timer.host,
        app=app,
        kind=timer.kind,
        when=str(timer.schedule.rhythm(timer.host)) if timer.schedule else "once",
        path=timer.path,
        command=timer.schedule and timer.schedule.command,
        next_at=format_optional_time(timer.due_at),
        last_at=format_optional_time(timer.last_at),
        last_status=timer.last_status,
        last_code=timer.last_code,
        last_detail=timer.last_detail,
        skipped=timer.last_skipped,
        holds_awake=timer.holds_awake,
        window_seconds=box.sweeper.window,
    )
