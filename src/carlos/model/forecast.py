"""What schedules will cost with no visitors, and what would cost less."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from math import inf
from statistics import fmean

from carlos.model.awake_time import INSTANT, Delays, Job, awake_periods
from carlos.model.prices import USD_AN_HOUR, usd_for
from carlos.model.schedules import Cron, Every, holds_awake
from carlos.model.times import DAY, HOUR, MINUTE, format_duration, roughly

HOURS_A_MONTH = 730

# Whole weeks where possible, so that weekdays and weekends count in proportion.
_HORIZONS = (364 * DAY, 28 * DAY, 7 * DAY, DAY, HOUR)
_MOST_TICKS = 15_000
_SAMPLE_DAYS = range(0, 35 * 11 * DAY, 11 * DAY)  # five of each weekday, spread over the months
_NEVER_SLEEPS = 0.95  # the awake share from which an instance counts as never sleeping
_LOOSER = [
    *(minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR for hours in (1, 2, 6, 12)),
    *(days * DAY for days in (1, 2, 7, 30)),
]


@dataclass(frozen=True)
class Forecast:
    """The forecast for one instance."""

    awake_share: float
    wakes_per_day: float


@dataclass(frozen=True)
class Outlook:
    """The forecast for an app.

    The share is a mean over its instances, and the other figures are totals.
    """

    instances: int
    awake_share: float
    wakes_per_day: float
    hours_per_month: float
    usd_per_month: float
    advice: list[str]


def forecast(jobs: Sequence[Job], window: float, now: float, delays: Delays = INSTANT) -> Forecast:
    if any(holds_awake(job.rhythm, window, now) for job in jobs):
        return Forecast(awake_share=1, wakes_per_day=0)
    ticks = (at - now for at in heapq.merge(*(job.rhythm.after(now) for job in jobs)))
    reach = next((at for n, at in enumerate(ticks) if n == _MOST_TICKS or at > _HORIZONS[0]), inf)
    horizon = next((length for length in _HORIZONS if length <= reach), reach)
    if horizon < _HORIZONS[0] and any(_follows_the_calendar(job) for job in jobs):
        days = [
            _play(jobs, window, now + at, min(horizon, DAY), 2 * window, delays)
            for at in _SAMPLE_DAYS
        ]
        return Forecast(fmean(d.awake_share for d in days), fmean(d.wakes_per_day for d in days))
    return _play(jobs, window, now, horizon, min(horizon, 31 * DAY), delays)


def _follows_the_calendar(job: Job) -> bool:
    return isinstance(job.rhythm, Cron) and not job.rhythm.repeats_weekly


def _play(
    jobs: Sequence[Job], window: float, start: float, length: float, lead: float, delays: Delays
) -> Forecast:
    """Simulate one period.

    The simulation begins `lead` seconds early, so that an instance which never sleeps does not
    count as waking.
    """
    end, awake, wakes = start + length, 0.0, 0
    for began, ended in awake_periods(jobs, window, start - lead, end, delays):
        awake += max(0, min(ended, end) - max(began, start))
        wakes += began >= start
    return Forecast(awake / length, wakes * DAY / length)


def _why_it_never_sleeps(
    jobs: Sequence[Job], window: float, now: float, delays: Delays
) -> list[str]:
    """Advice on why an instance stays awake. Empty if one schedule's warning says it already."""
    if any(holds_awake(job.rhythm, window, now) for job in jobs):
        return []
    if forecast(jobs, window, now).awake_share < _NEVER_SLEEPS:
        takes = f"the app takes {roughly(sum(delays))} to start and stop"
        return [f"{takes}, which leaves the instance next to no time to sleep"]
    if forecast([replace(job, takes=0) for job in jobs], window, now).awake_share < _NEVER_SLEEPS:
        slowest = max(jobs, key=lambda job: job.takes)
        takes = f"the handler of {slowest.name} takes {roughly(slowest.takes)}"
        return [f"{takes}, which leaves the instance next to no time to sleep"]
    names = " and ".join(job.name for job in jobs)
    return [f"{names} together leave the instance next to no time to sleep"]


def _looser(
    jobs: Sequence[Job], window: float, now: float, delays: Delays
) -> tuple[str, Forecast] | None:
    """A longer interval that would let the instance sleep half the time, and its forecast."""
    for interval in (interval for interval in _LOOSER if interval > 2 * window):
        tight = [job for job in jobs if not job.rhythm.has_gap_over(interval - 1, now)]
        loosened = [replace(job, rhythm=Every(interval)) if job in tight else job for job in jobs]
        if tight and (result := forecast(loosened, window, now, delays)).awake_share <= 0.5:
            names = " and ".join(job.name for job in tight)
            return f"--every {format_duration(interval)} for {names}", result
    return None


def outlook(
    samples: Sequence[Sequence[Job]],
    window: float,
    now: float,
    sleepers: int = 1,
    always_on: int = 0,
    price: Decimal = USD_AN_HOUR,
    delays: Delays = INSTANT,
) -> Outlook:
    """Forecast an app. `samples` has the jobs of some of its `sleepers`, which stand for all."""

    def of_all(forecasts: Sequence[Forecast]) -> Outlook:
        awake = fmean(each.awake_share for each in forecasts) * sleepers + always_on
        return Outlook(
            instances=sleepers + always_on,
            awake_share=round(awake / (sleepers + always_on), 4),
            wakes_per_day=round(fmean(each.wakes_per_day for each in forecasts) * sleepers, 2),
            hours_per_month=round(awake * HOURS_A_MONTH, 2),
            usd_per_month=float(usd_for(awake * HOURS_A_MONTH, price)),
            advice=[],
        )

    result = of_all(forecasts := [forecast(jobs, window, now, delays) for jobs in samples])
    if sleepers and forecasts[0].awake_share >= _NEVER_SLEEPS:
        result.advice.extend(_why_it_never_sleeps(samples[0], window, now, delays))
        if way_out := _looser(samples[0], window, now, delays):
            change, then = way_out[0], of_all([way_out[1]])
            result.advice.append(
                f"with {change}, it would be awake {percent(then.awake_share)} of the time, "
                f"${then.usd_per_month:,.2f} a month"
            )
    return result


def percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"
