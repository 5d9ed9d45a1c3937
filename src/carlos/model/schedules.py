"""When a schedule occurs: on a fixed grid, or by a five-field line with Debian cron's rules."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from itertools import count, pairwise, takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from carlos.model.errors import BadInput
from carlos.model.times import DAY, format_duration

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_EXPECTED = "expected five fields (minute hour day month weekday) like '*/5 * * * *', or @daily"
# Sunday is both 0 and 7, and a range of weekdays that ends on it needs the 7.
_UP_TO_SUNDAY = re.compile(r"(?i)\b(mon|tue|wed|thu|fri|sat|0*[1-7])-(?:sun|0+)\b(?=\S*$)")
_CALENDAR_CYCLE = 28 * 366 * DAY  # after which dates fall on the same weekdays again

MAX_SCHEDULES = 20


@dataclass(frozen=True)
class Cron:
    line: str
    zone: str = "UTC"

    @classmethod
    def parse(cls, line: str, zone: str | None, now: float) -> "Cron":
        fields = _UP_TO_SUNDAY.sub(r"\1-7", " ".join(line[:513].split()))
        cron = cls(fields, _checked_zone("UTC" if zone is None else zone))
        # cronsim would read a sixth field as seconds.
        if len(cron._fields) != 5 or len(line) > 512:
            raise BadInput(f"bad cron line {line!r}", _EXPECTED)
        try:
            first = next(cron.after(now), None)
        except CronSimError as error:
            problem = str(error).lower().replace("day-of-month", "or impossible day of the month")
            raise BadInput(f"bad cron line {line!r} ({problem})", _EXPECTED) from None
        if first is None:
            raise BadInput(f"cron line {line!r} can never fire", "name a day and time that occur")
        return cron

    def __str__(self) -> str:
        return f"cron {self.line}" + ("" if self.zone == "UTC" else f" ({self.zone})")

    def after(self, instant: float) -> Iterator[int]:
        """Every occurrence later than `instant`, in order."""
        zone = UTC if self.zone == "UTC" else ZoneInfo(self.zone)
        for moment in CronSim(" ".join(self._fields), datetime.fromtimestamp(instant, zone)):
            # Inside a repeated hour cronsim can answer with a time that has passed.
            if (occurrence := int(moment.timestamp())) > instant:
                instant = occurrence
                yield occurrence

    def next_after(self, instant: float) -> int | None:
        return _next_after(self, int(instant // 60 * 60))

    def catch_up(self, first: int, now: float) -> tuple[int, int]:
        """The latest occurrence from `first` to `now`, and how many came before it."""
        return _catch_up(self, first, int(now // 60 * 60))

    def has_gap_over(self, seconds: float, now: float) -> bool:
        return _has_gap_over(self, seconds, int(now // DAY * DAY))

    @property
    def repeats_weekly(self) -> bool:
        return self._fields[2:4] == ["*", "*"]

    @property
    def _fields(self) -> list[str]:
        return _ALIASES.get(self.line.lower(), self.line).split()

    def _between(self, start: float, end: float) -> list[int]:
        return list(takewhile(lambda occurrence: occurrence <= end, self.after(start)))


def _checked_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise BadInput(
            f"unknown time zone {name!r}", "expected an IANA name like Europe/Dublin"
        ) from None
    return name


# These caches spare every instance of an app from repeating the same walk.
@lru_cache(maxsize=1024)
def _next_after(cron: Cron, minute: int) -> int | None:
    return next(cron.after(minute), None)


@lru_cache(maxsize=1024)
def _catch_up(cron: Cron, first: int, minute: int) -> tuple[int, int]:
    passed = cron._between(first, minute)
    return (passed[-1] if passed else first), len(passed)


@lru_cache(maxsize=1024)
def _has_gap_over(cron: Cron, seconds: float, today: int) -> bool:
    return any(gap > seconds for gap in _kinds_of_gap(cron, today))


def _kinds_of_gap(cron: Cron, today: int) -> Iterator[int]:
    """Gaps within a day, between days and across clock changes, without walking every minute."""
    minute, hour, *calendar = cron._fields
    times = Cron(f"{minute} {hour} * * *")._between(today - 1, today + DAY - 1)
    yield from _gaps(times)

    horizon = 2 * DAY if calendar == ["*", "*", "*"] else _CALENDAR_CYCLE
    days = Cron(" ".join(["0", "0", *calendar])).after(today)
    for day, next_day in pairwise(days):
        yield next_day - day - (times[-1] - times[0])
        if day > today + horizon:
            break

    zone = ZoneInfo(cron.zone)
    for day in range(today, today + 366 * DAY, DAY):
        before, after = (datetime.fromtimestamp(t, zone).utcoffset() for t in (day, day + DAY))
        if before != after:
            yield from _gaps(cron._between(day - 2 * DAY, day + 3 * DAY))


def _gaps(occurrences: list[int]) -> Iterator[int]:
    return (later - earlier for earlier, later in pairwise(occurrences))


@dataclass(frozen=True)
class Every:
    """A fixed grid: each instant that is a whole number of intervals from `offset`."""

    interval: int
    offset: int = 0

    def __str__(self) -> str:
        return f"every {format_duration(self.interval)}"

    def after(self, instant: float) -> Iterator[int]:
        return count(self.next_after(instant), self.interval)

    def next_after(self, instant: float) -> int:
        return self._latest(instant) + self.interval

    def catch_up(self, first: int, now: float) -> tuple[int, int]:
        """The latest occurrence from `first` to `now`, and how many came before it."""
        latest = self._latest(now)
        return latest, (latest - first) // self.interval

    def has_gap_over(self, seconds: float, now: float) -> bool:
        return self.interval > seconds

    def _latest(self, instant: float) -> int:
        return int(instant) - (int(instant) - self.offset) % self.interval


Rhythm = Every | Cron


def grid_offset(host: str) -> int:
    """One offset per host, so that instances spread out and a host's own schedules coincide.

    Stored rhythms depend on this value: it may never change.
    """
    return int.from_bytes(hashlib.sha256(host.encode()).digest()[:6])


def holds_awake(rhythm: Rhythm, window: float, now: float) -> bool:
    """Whether this schedule alone keeps an instance awake.

    As for the guard, a gap of exactly one window is enough.
    """
    return not rhythm.has_gap_over(window, now)
