"""What an app's instances used in a period, and what their awake time costs."""

from datetime import UTC, datetime
from math import inf

from pydantic import BaseModel

from carlos.core.durations import HOUR
from carlos.core.errors import BadInput
from carlos.core.forecast import usd_for
from carlos.core.times import parse_moment
from carlos.meter import Usage
from carlos.operations.context import Caller, Context, Listing, chosen_instances


class UsageRow(BaseModel):
    host: str
    app: str
    id: str
    awake_seconds: float
    by_cause: dict[str, float]
    wakes: int
    requests: int
    egress_bytes: int
    usd: float


async def list_usage(
    box: Context, caller: Caller, app_name: str, since: str | None, until: str | None
) -> Listing[UsageRow]:
    """Of this month so far, by default."""
    now = box.clock.utc()
    end = inf if until is None else parse_moment(until, now)
    start = _start_of_month(min(now, end - 1)) if since is None else parse_moment(since, now)
    if start >= end:
        raise BadInput(f"--since {since!r} is not before --until {until!r}")
    app, records = await chosen_instances(box, caller, app_name, None)
    usages = {record.id: Usage(record.host) for record in records}
    usages |= await box.meter.usage(app.id, start, end)
    rows = (_row(app.name, instance_id, usage) for instance_id, usage in usages.items())
    return Listing(items=sorted(rows, key=lambda row: row.host))


def _start_of_month(instant: float) -> float:
    day = datetime.fromtimestamp(instant, UTC)
    return datetime(day.year, day.month, 1, tzinfo=UTC).timestamp()


def _row(app: str, instance_id: str, usage: Usage) -> UsageRow:
    seconds = round(sum(usage.by_cause.values()), 3)
    return UsageRow(
        host=usage.host,
        app=app,
        id=instance_id,
        awake_seconds=seconds,
        by_cause=dict(sorted(usage.by_cause.items(), key=lambda item: -item[1])),
        wakes=usage.wakes,
        requests=usage.requests,
        egress_bytes=usage.egress_bytes,
        usd=float(usd_for(seconds / HOUR, places=8)),
    )
