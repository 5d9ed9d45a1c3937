"""Instants: unix seconds inside the box, RFC 3339 in UTC outside it."""

from datetime import UTC, datetime

from carlos.core.durations import DAY, parse_duration, roughly
from carlos.core.errors import BadInput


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
    """A time, the start of a day in UTC, or a duration before now."""
    try:
        if text.count("-") == 2 and ":" not in text:
            return parse_time(f"{text.strip()}T00:00:00Z")
        return parse_time(text) if ":" in text else now - parse_duration(text, longest=3650 * DAY)
    except BadInput:
        expected = "expected a duration like 90s or 1h, a date, or a time like 2030-01-31T09:00:00Z"
        raise BadInput(f"bad time {text!r}", expected) from None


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
