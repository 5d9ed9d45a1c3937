"""Parses and formats durations, such as 90s or 1h30m, and instants.

An instant is unix seconds inside the box, and RFC 3339 in UTC outside it.
"""

import re
from datetime import UTC, datetime

from carlos.model.errors import BadInput

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_UNITS = {"d": DAY, "h": HOUR, "m": MINUTE, "s": 1}
_DURATION = re.compile("".join(f"(?:([0-9]{{1,9}}){unit})?" for unit in _UNITS))


def parse_duration(text: str, *, longest: int = 30 * DAY) -> int:
    """Parse a duration into whole seconds, from one up to `longest`."""
    match = _DURATION.fullmatch(text.strip())
    counts = match.groups("0") if match else ()
    seconds = sum(int(count) * size for count, size in zip(counts, _UNITS.values(), strict=False))
    if not 1 <= seconds <= longest:
        raise BadInput(
            f"bad duration {text!r}",
            f"expected a form like 90s, 5m, 1h30m or 7d, from 1s to {format_duration(longest)}",
        )
    return seconds


def format_duration(seconds: float, *, units: int = len(_UNITS)) -> str:
    """The inverse of `parse_duration`, cut to the largest `units` units."""
    left = max(0, round(seconds))
    parts = []
    for unit, size in _UNITS.items():
        count, left = divmod(left, size)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts[:units]) or "0s"


def roughly(seconds: float) -> str:
    return format_duration(seconds, units=2)


def back_off(failures: int, *, longest: float = MINUTE) -> float:
    """The wait after so many failures in a row: 1 s, then doubling."""
    return min(longest, 2.0 ** min(failures - 1, 32))


def parse_time(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None or not 2 <= moment.year <= 9000:
        raise BadInput(
            f"bad time {text!r}", "expected RFC 3339 with an offset, like 2030-01-31T09:00:00Z"
        )
    return moment.timestamp()


def parse_moment(text: str, now: float) -> float:
    """Parse a time, a date (its start in UTC), or a duration before now."""
    try:
        if text.count("-") == 2 and ":" not in text:
            return parse_time(f"{text.strip()}T00:00:00Z")
        return parse_time(text) if ":" in text else now - parse_duration(text, longest=3650 * DAY)
    except BadInput:
        expected = "expected a duration like 90s or 1h, a date, or a time like 2030-01-31T09:00:00Z"
        raise BadInput(f"bad time {text!r}", f"{expected}, with its Z or offset") from None


def format_time(instant: float, *, milliseconds: bool = False) -> str:
    precision = "milliseconds" if milliseconds else "seconds"
    return datetime.fromtimestamp(instant, UTC).isoformat("T", precision).replace("+00:00", "Z")


def format_optional_time(instant: float | None) -> str | None:
    return None if instant is None else format_time(instant)


def relative(moment: str | None, now: float) -> str:
    if moment is None:
        return "-"
    ahead = parse_time(moment) - now
    return f"in {roughly(ahead)}" if ahead > 0 else f"{roughly(-ahead)} ago"
