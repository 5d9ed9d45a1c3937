"""Forecasts an app's cost, with the times that its journal has measured."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

from carlos.base.jobs import Priority
from carlos.control.context import Caller, Context, chosen_instances, is_static
from carlos.control.operations.usage import price_history
from carlos.control.remote_calls import at_their_owners
from carlos.db.journal.journal import Event, EventKind
from carlos.model.awake_time import Delays, Job
from carlos.model.forecast import HOURS_A_MONTH, Outlook, forecast, outlook
from carlos.model.lifecycle import EARLY, Cause, Ending
from carlos.model.prices import usd_for
from carlos.model.records import App, Release, Schedule
from carlos.model.schedules import Every
from carlos.model.times import DAY, HOUR

_HOSTS_SAMPLED = 5
_TICKS_MEASURED = 20
_WAKES_MEASURED = 20
# These go with the handler times, so that the answer keeps the shape that older boxes expect.
_START, _STOP = "#start", "#stop"
_ORDERLY = (Ending.COMMAND, Ending.SHUTDOWN, Ending.MOVED, *EARLY)
_EVENTS_READ = 10_000
_WORTH_A_WARNING = 0.25  # of a day, for one instance


async def forecast_app(
    box: Context,
    caller: Caller,
    app_name: str,
    host: str | None,
    unsaved: Mapping[str, Schedule] = {},
) -> Outlook:
    """Forecast an app or one instance. An app with no instance is forecast as if it had one."""
    app, records = await chosen_instances(box, caller, app_name, host)
    app = app.but(schedules=app.but(schedules={**app.schedules, **unsaved}).active_schedules)
    if host is None:  # a copy without ticks costs nothing with no visitors, unless it is always on
        records = [record for record in records if record.gets_timers or not record.hibernate]
    elif not records[0].gets_timers:
        app = app.but(schedules={})
    if is_static(box, app):
        app, records = app.but(schedules={}), [record.but(hibernate=True) for record in records]
    sleepers = [record.host for record in records if record.hibernate]
    ids, now, window = [record.id for record in records], box.clock.utc(), box.sweeper.window
    measured = await _measured(box, ids, list(app.schedules))
    takes = {
        name: fmean(times[name] for times, _ in measured if name in times)
        for name in {name for times, _ in measured for name in times}
    }

    # A host shifts all its --every schedules alike, so hosts differ only beside a cron line.
    is_mixed = len({schedule.every is None for schedule in app.schedules.values()}) > 1
    hosts = sleepers[: _HOSTS_SAMPLED if is_mixed else 1] or [f"{app.name}.{box.site.domain}"]
    always_on = len(records) - len(sleepers)
    result = await box.services.jobs.run(
        Priority.URGENT,
        outlook,
        [_jobs(app, each, takes) for each in hosts],
        window,
        now,
        sleepers=len(sleepers) if records else 1,
        always_on=always_on,
        price=(await price_history(box)).current["instance_hours"].price,
        delays=Delays(takes.get(_START, 0), takes.get(_STOP, 0)),
    )
    return replace(
        result, advice=[*result.advice, *(line for _, more in measured for line in more)]
    )


async def of_background_work(box: Context, app: App, release: Release) -> list[str]:
    """A warning, with the two ways out, if a release has work that stops with a sleep."""
    plan, sleepers = release.plan, [one for one in box.declared.living(app.id) if one.hibernate]
    work = [*(f"the {name}: line" for name in plan.workers), *filter(None, [plan.scheduler])]
    if not (work and sleepers) or release.is_static:
        return []
    price = (await price_history(box)).current["instance_hours"].price
    hourly = forecast([Job("job", Every(HOUR))], box.sweeper.window, box.clock.utc()).awake_share
    always, by_ticks = (usd_for(share * HOURS_A_MONTH, price) for share in (1, hourly))
    each = " for each instance" * (len(sleepers) > 1)
    return [
        f"{' and '.join(work)} run{'s' * (len(work) == 1)} only while the instance is awake. "
        f"Either keep it awake with `carlos instances create --host {sleepers[0].host} "
        f"--no-hibernate`, for ${always:,.2f} a month{each}, or give timed work to "
        f"`carlos schedule set --name NAME --every 1h --command LINE`, for ${by_ticks:,.2f}"
    ]


@at_their_owners
async def _measured(
    box: Context, instance_ids: list[str], schedules: list[str]
) -> list[tuple[dict[str, float], list[str]]]:
    """The measured times of handlers, starts and stops, and advice on unplanned wakes."""
    kinds, since = [EventKind.TICK, EventKind.WOKE], box.clock.utc() - DAY
    unplanned = await box.journal.search(
        instance_ids, kinds, _EVENTS_READ, lambda event: bool(_surprise(event)), since
    )
    takes = await _handler_times(box, schedules, instance_ids)
    takes |= await _start_and_stop_times(box, instance_ids)
    return [(takes, _of_surprises(unplanned, box.sweeper.window))]


def _jobs(app: App, host: str, takes: dict[str, float]) -> list[Job]:
    schedules = sorted(app.schedules.items())
    return [Job(name, schedule.rhythm(host), takes.get(name, 0)) for name, schedule in schedules]


async def _handler_times(
    box: Context, schedules: list[str], instance_ids: list[str]
) -> dict[str, float]:
    """The mean time of each schedule's handler.

    Each schedule has its own quota of ticks, or a frequent one would hide a slow one.
    """
    seconds: dict[str, list[float]] = defaultdict(list)

    def take(tick: Event) -> bool:
        name, answered = tick.data["name"], tick.data["code"] is not None
        if wanted := answered and name in schedules and len(seconds[name]) < _TICKS_MEASURED:
            seconds[name].append(tick.data.get("handler_seconds", tick.data["seconds"]))
        return wanted

    quota = _TICKS_MEASURED * len(schedules)
    await box.journal.search(instance_ids, [EventKind.TICK], quota, take)
    return {name: fmean(times) for name, times in seconds.items()}


async def _start_and_stop_times(box: Context, instance_ids: list[str]) -> dict[str, float]:
    """The mean times of a start and a stop.

    Those for commands count only if there are no others, because a deploy's start may include a
    migration.
    """
    ready: dict[str, float] = {}
    usual: dict[str, list[float]] = defaultdict(list)
    other: dict[str, list[float]] = defaultdict(list)

    def take(event: Event) -> bool:
        """Note one event. Events come newest first, so a start's length comes before its cause."""
        data = event.data
        if event.kind == EventKind.READY:
            ready[event.instance_id] = data["seconds"]
        elif event.kind == EventKind.WOKE and event.instance_id in ready:
            times = other if data["cause"] == Cause.COMMAND else usual
            times[_START].append(ready.pop(event.instance_id))
        elif event.kind == EventKind.SLEPT and data["ending"] in (Ending.IDLE, *_ORDERLY):
            (usual if data["ending"] == Ending.IDLE else other)[_STOP].append(data["seconds"])
        return all(len(usual.get(name, ())) >= _WAKES_MEASURED for name in (_START, _STOP))

    kinds = [EventKind.WOKE, EventKind.READY, EventKind.SLEPT]
    await box.journal.search(instance_ids, kinds, 1, take)
    return {name: fmean(times[:_WAKES_MEASURED]) for name, times in (other | usual).items()}


def _surprise(event: Event) -> str | None:
    """What kind of unplanned wake or tick this event is. None if a schedule predicts it."""
    if event.kind == EventKind.WOKE:
        return "next-due wakes" if event.data["cause"] == "next-due" else None
    if event.data["attempt"] > 1:
        return "retries"
    return "one-shot ticks" if event.data["timer_kind"] == "once" else None


def _of_surprises(events: list[Event], window: float) -> list[str]:
    counts = Counter((_surprise(event), event.host) for event in events)
    worst: dict[str | None, str] = {}
    for (kind, host), count in counts.most_common():
        if count * window >= _WORTH_A_WARNING * DAY:
            worst.setdefault(
                kind,
                f"{host} had {count} {kind} in the last day, which this forecast leaves out; "
                "each can keep it awake for a window",
            )
    return list(worst.values())
