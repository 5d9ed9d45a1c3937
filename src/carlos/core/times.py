"""Instants: unix seconds inside the box, RFC 3339 in UTC outside it."""

from datetime import UTC, datetime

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


def format_time(instant: float) -> str:
    return datetime.fromtimestamp(instant, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def format_optional_time(instant: float | None) -> str | None:
    return None if instant is None else format_time(instant)
