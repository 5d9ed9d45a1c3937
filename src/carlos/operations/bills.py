"""An account's bill. Each calendar month has its own lines and its own allowances."""

from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, PlainSerializer

from carlos.core.durations import HOUR
from carlos.core.prices import GB, UNITS, Month, charge, months
from carlos.core.records import Tenure
from carlos.core.times import format_time
from carlos.operations.context import Caller, Context
from carlos.operations.usage import UsageRow, deleted_apps, living_apps, period, usage_rows

Exact = Annotated[Decimal, PlainSerializer(lambda amount: f"{amount:f}", str, when_used="json")]


class BillLine(BaseModel):
    month: str
    item: str
    unit: str
    used: Exact
    free: Exact
    billable: Exact
    price: Exact
    usd: Exact


class Bill(BaseModel):
    account: str
    since: str
    until: str
    lines: list[BillLine]
    usd: Exact


async def bill(box: Context, caller: Caller, since: str | None, until: str | None) -> Bill:
    now = box.clock.utc()
    start, end = period(since, until, now)
    end = max(start, min(end, now))
    lines = []
    for month in months(max(start, Month.of(caller.account.created_at).start), end):
        part = max(start, month.start), min(end, month.end)
        lines += await lines_for(box, caller, *part, await usage_rows(box, caller, *part))
    return Bill(
        account=caller.account.name,
        since=format_time(start),
        until=format_time(end),
        lines=lines,
        usd=sum((line.usd for line in lines), Decimal("0.00")),
    )


async def lines_for(
    box: Context, caller: Caller, start: float, end: float, rows: list[UsageRow]
) -> list[BillLine]:
    """Of a period within one month."""
    month = Month.of(start)
    length = month.end - month.start
    apps = [Tenure.of(app, end) for app in await living_apps(box, caller)]
    apps += await deleted_apps(box, caller)
    used = {
        "instance_hours": sum(row.awake_seconds for row in rows) / HOUR,
        "egress": sum(row.egress_bytes for row in rows) / GB,
        "storage": sum(row.storage_gb_hours for row in rows) * HOUR / length,
        "apps": sum(max(0, min(end, app.ended) - max(start, app.began)) for app in apps) / length,
        "memory": sum(row.memory_gb_hours for row in rows),
    }

    def line(item: str, units: float) -> BillLine:
        rate = box.rates[item]
        charged = charge(units, rate)._asdict()
        return BillLine(month=str(month), item=item, unit=UNITS[item], **vars(rate), **charged)

    return [line(item, units) for item, units in used.items()]
