"""Replays the box's recent history under another window, and draws an instance's timeline."""

from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field

from carlos.base.jobs import Priority
from carlos.control.context import Caller, Context, find_instance
from carlos.control.operations.usage import price_history
from carlos.control.remote_calls import at_its_owner
from carlos.control.reports.capacity import Crowding, Replayed, Subject, Use, Window, replay
from carlos.control.reports.timeline import Timeline, timeline
from carlos.engine.instance import Instance
from carlos.model.errors import BadInput
from carlos.model.forecast import HOURS_A_MONTH
from carlos.model.prices import usd_for
from carlos.model.schedules import holds_awake
from carlos.model.times import DAY, HOUR, format_time, parse_duration, parse_moment

LONGEST_REPLAY = 30 * DAY

Class = Literal["no schedule", "schedule within the window", "schedule beyond the window"]


class Daily(BaseModel):
    hours_per_day: float
    wakes_per_day: float


class UnderWindow(Daily, populate_by_name=True, serialize_by_alias=True):
    kind: Class = Field(alias="class")


class CapacityRow(BaseModel):
    host: str
    app: str
    always_on: bool
    answers_202: bool
    uses_next_due: bool
    memory_bytes: int
    recorded: Daily
    present: UnderWindow
    proposed: UnderWindow
    with_suspension: UnderWindow | None  # under the proposed window


class Totals(Daily):
    window_seconds: float
    usd_per_month: float
    peak_awake: int
    peak_memory_bytes: int
    chart: list[int]


class Capacity(BaseModel):
    since: str
    until: str
    present: Totals
    proposed: Totals
    with_suspension: Totals | None
    suspended: int  # right now,
    suspended_memory_bytes: int  # and without what is in swap
    instances: list[CapacityRow]


async def capacity(box: Context, caller: Caller, idle: str | None, since: str | None) -> Capacity:
    """Replay every instance of this box under the present window, and under `idle`."""
    caller.require_operator()
    now, present = box.clock.utc(), box.sweeper.window
    windows = [present, present if idle is None else parse_duration(idle)]
    asked = now - LONGEST_REPLAY if since is None else parse_moment(since, now)
    if not now - LONGEST_REPLAY <= asked < now:
        raise BadInput(f"bad --since {since!r}", "expected a moment in the last 30 days")
    start = max(asked, await box.meter.history_began())
    instances = sorted(
        (one for one in box.instances.living.values() if not one.is_closed),
        key=lambda one: (one.declared.app.name, one.record.host),
    )
    subjects = await _subjects(box, instances, start)
    variants = [*map(Window, windows), *[Window(windows[1], suspends=True)] * (idle is not None)]
    replayed, crowdings = await box.services.jobs.run(
        Priority.BACKGROUND, replay, box.meter.path, subjects, variants, start, now
    )
    asking = await box.registry.users_of_next_due()

    def row(instance: Instance, subject: Subject, result: Replayed) -> CapacityRow:
        # A new instance's first minutes must not stand for its whole day.
        days = max(now - subject.start, min(now - start, DAY), 1) / DAY
        app, schedules = instance.declared.app, instance.declared.schedules

        def under(window: float, use: Use) -> UnderWindow:
            kind: Class = "schedule beyond the window" if schedules else "no schedule"
            if any(holds_awake(one.rhythm(""), window, now) for one in schedules.values()):
                kind = "schedule within the window"
            return UnderWindow(kind=kind, **_daily(use, days))

        return CapacityRow(
            host=instance.record.host,
            app=app.name,
            always_on=subject.always_on,
            answers_202=result.answers_202,
            uses_next_due=result.woke_for_next_due or subject.id in asking,
            memory_bytes=subject.memory,
            recorded=Daily(**_daily(result.recorded, days)),
            present=under(windows[0], result.uses[0]),
            proposed=under(windows[1], result.uses[1]),
            with_suspension=None if idle is None else under(windows[1], result.uses[2]),
        )

    rows = list(map(row, instances, subjects, replayed))
    price = (await price_history(box)).current["instance_hours"].price
    suspending = [row.with_suspension for row in rows if row.with_suspension]
    suspended = {one.record.id for one in box.instances.admission.suspended}
    return Capacity(
        with_suspension=None
        if idle is None
        else _totals(price, windows[1], suspending, crowdings[2]),
        suspended=len(suspended),
        suspended_memory_bytes=sum((await box.runtime.memory(suspended)).values()),
        since=format_time(start),
        until=format_time(now),
        present=_totals(price, windows[0], [row.present for row in rows], crowdings[0]),
        proposed=_totals(price, windows[1], [row.proposed for row in rows], crowdings[1]),
        instances=rows,
    )


async def timeline_of(box: Context, caller: Caller, host: str, seconds: float) -> Timeline:
    return await _timeline(box, (await find_instance(box, caller, host))[1].record.id, seconds)


@at_its_owner
async def _timeline(box: Context, instance_id: str, seconds: float) -> Timeline:
    instance = box.instances.find(instance_id)
    instance.activity.visits.flush(box.clock.monotonic())
    await box.meter.catch_up()
    now = box.clock.utc()
    return await box.services.jobs.run(
        Priority.URGENT,
        timeline,
        box.meter.path,
        instance.record.id,
        now - seconds,
        now,
        is_awake=instance.activity.counter is not None,
        always_on=not (instance.record.hibernate or instance.state.is_static),
    )


async def _subjects(box: Context, instances: list[Instance], start: float) -> list[Subject]:
    awake = {one.record.id: one for one in instances if one.activity.counter}
    for instance in awake.values():
        instance.activity.visits.flush(box.clock.monotonic())
    await box.meter.catch_up()
    timers = (await box.registry.outlook(awake, until=0)).earliest_timers
    memory = await box.meter.footprints()
    return [
        Subject(
            id=record.id,
            start=max(start, record.created_at),
            is_awake=record.id in awake,
            always_on=not (record.hibernate or instance.state.is_static),
            next_tick=timers[record.id][1] if record.id in timers else None,
            memory=memory.get(record.id, 0),
        )
        for instance, record in ((one, one.record) for one in instances)
    ]


def _daily(use: Use, days: float) -> dict[str, float]:
    return {
        "hours_per_day": round(use.seconds / HOUR / days, 3),
        "wakes_per_day": round(use.wakes / days, 2),
    }


def _totals(price: Decimal, window: float, rows: list[UnderWindow], crowding: Crowding) -> Totals:
    hours = sum(row.hours_per_day for row in rows)
    return Totals(
        window_seconds=window,
        hours_per_day=round(hours, 3),
        wakes_per_day=round(sum(row.wakes_per_day for row in rows), 2),
        usd_per_month=float(usd_for(hours * HOURS_A_MONTH / 24, price)),
        **vars(crowding),
    )
