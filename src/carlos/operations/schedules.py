"""Schedules: set, list, remove and run."""

from pydantic import BaseModel

from carlos.catalog import Stored, keys, load_all
from carlos.core import names
from carlos.core.cron import Cron
from carlos.core.durations import parse_duration
from carlos.core.errors import BadInput, Conflict, NotFound
from carlos.core.records import App, InstanceRecord, Schedule
from carlos.core.schedules import MAX_SCHEDULES
from carlos.core.timers import Kind, Timer
from carlos.core.times import format_optional_time
from carlos.operations.context import Caller, Context, Listing, amend, find_app, find_instance


class ScheduleSettings(BaseModel, extra="forbid"):
    path: str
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
    next_at: str | None
    last_at: str | None
    last_status: str | None
    last_code: int | None
    last_detail: str
    skipped: int
    holds_awake: bool
    window_seconds: float


class RecordedSchedule(BaseModel):
    name: str
    when: str
    path: str
    timers: list[TimerRow]


async def set_schedule(
    box: Context, caller: Caller, app_name: str, name: str, settings: ScheduleSettings
) -> RecordedSchedule:
    names.timer_name(name)
    schedule = parse_schedule(settings, box.clock.utc())
    caller.remarks.append(str(schedule.rhythm("")))

    def with_schedule(app: App) -> App:
        if name not in app.schedules and len(app.schedules) >= MAX_SCHEDULES:
            raise Conflict(f"{app.name} already has {MAX_SCHEDULES} schedules", "remove one first")
        merged = app.schedules.get(name, schedule).but(**dict(schedule))
        return app.but(schedules=app.schedules | {name: merged})

    app = await amend(box, await find_app(box, caller, app_name), with_schedule)
    rows = [
        _row(box, app, timer)
        for instance in await load_all(box.catalog, keys.instance(app.id), InstanceRecord)
        for timer in await _statuses(box, instance.record.id, f"schedule/{name}")
        if timer.name == name
    ]
    return RecordedSchedule(
        name=name, when=str(schedule.rhythm("")), path=schedule.path, timers=rows
    )


async def remove_schedule(box: Context, caller: Caller, app_name: str, name: str) -> None:
    stored = await _app_with_schedule(box, caller, app_name, name)
    await amend(
        box,
        stored,
        lambda app: app.but(schedules={n: s for n, s in app.schedules.items() if n != name}),
    )


async def request_run(
    box: Context, caller: Caller, app_name: str, name: str, host: str | None
) -> Listing[str]:
    """Returns the hosts on which the timer is now due."""
    app = (await _app_with_schedule(box, caller, app_name, name)).record
    if host is None:
        instances = await load_all(box.catalog, keys.instance(app.id), InstanceRecord)
    else:
        instances = [(await find_instance(box, caller, host, app_name))[1]]
    living = [stored.record for stored in instances if not stored.record.deletion]
    if not living:
        raise Conflict(f"{app.name} has no instance to run it on", "see `carlos instances create`")
    for instance in living:
        await box.timers.request_run(instance.id, name)
    return Listing(items=[instance.host for instance in living])


async def list_timers(
    box: Context, caller: Caller, app_name: str, after: str, limit: int
) -> Listing[TimerRow]:
    """A page holds the timers of `limit` instances."""
    app = (await find_app(box, caller, app_name)).record
    prefix = keys.instance(app.id)
    page = await box.catalog.page(prefix, after=prefix + after, limit=limit)
    rows = [
        _row(box, app, timer)
        for entry in page.entries
        for timer in await _statuses(box, entry.key.removeprefix(prefix))
    ]
    return Listing(items=rows, next=page.cursor(prefix))


async def timers_at(box: Context, caller: Caller, host: str) -> list[TimerRow]:
    """Its schedules, and the first of its one-shots."""
    app, instance = await find_instance(box, caller, host)
    timers = await _statuses(box, instance.record.id)
    timers.sort(key=lambda timer: (timer.kind == "once", timer.once.at if timer.once else 0))
    return [_row(box, app, timer) for timer in timers[: 2 * MAX_SCHEDULES]]


def parse_schedule(settings: ScheduleSettings, now: float) -> Schedule:
    path = names.request_path(settings.path)
    if settings.cron is not None and settings.every is None:
        cron = Cron.parse(settings.cron, settings.tz, now)
        return Schedule(path=path, cron=cron.line, tz=cron.zone)
    if settings.every is None or settings.cron is not None:
        raise BadInput("a schedule takes exactly one of --every and --cron")
    if settings.tz is not None:
        raise BadInput(f"--tz {settings.tz!r} means nothing to --every", "use it with --cron")
    return Schedule(path=path, every=parse_duration(settings.every))


async def _app_with_schedule(box: Context, caller: Caller, app_name: str, name: str) -> Stored[App]:
    stored = await find_app(box, caller, app_name)
    if names.timer_name(name) not in stored.record.schedules:
        raise NotFound(f"{app_name} has no schedule named {name!r}", "see `carlos schedule ls`")
    return stored


async def _statuses(box: Context, instance_id: str, within: str = "") -> list[Timer]:
    prefix = keys.timer_statuses(instance_id) + within
    return [stored.record for stored in await load_all(box.catalog, prefix, Timer)]


def _row(box: Context, app: App, timer: Timer) -> TimerRow:
    return TimerRow(
        name=timer.name,
        host=timer.host,
        app=app.name,
        kind=timer.kind,
        when=str(timer.schedule.rhythm(timer.host)) if timer.schedule else "once",
        path=timer.path,
        next_at=format_optional_time(timer.due_at),
        last_at=format_optional_time(timer.last_at),
        last_status=timer.last_status,
        last_code=timer.last_code,
        last_detail=timer.last_detail,
        skipped=timer.last_skipped,
        holds_awake=timer.holds_awake,
        window_seconds=box.sweeper.window,
    )
