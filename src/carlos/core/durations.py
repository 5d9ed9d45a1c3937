"""Durations as people type and read them: 90s, 5m, 1h30m, 7d."""

import re

from carlos.core.errors import BadInput

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_UNITS = {"d": DAY, "h": HOUR, "m": MINUTE, "s": 1}
_DURATION = re.compile("".join(f"(?:([0-9]{{1,9}}){unit})?" for unit in _UNITS))


def parse_duration(text: str, *, longest: int = 30 * DAY) -> int:
    """Whole seconds, from one up to `longest`."""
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
