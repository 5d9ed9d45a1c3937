"""An account's bill. Each calendar month has its own lines and its own allowances."""

from collections.abc import Collection
from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, PlainSerializer

from carlos.core.durations import HOUR
from carlos.core.prices import GB, UNITS, Month, charge, months
from carlos.core.records import Tenure
from carlos.core.times import format_time
from carlos.operations.context import Caller, Context
from carlos.operations.usage import deleted_apps, living_apps, period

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
    tenures = [Tenure.of(app, now) for app in await living_apps(box, caller)]
    tenures += await deleted_apps(box, caller)
    lines = []
    for month in months(max(start, Month.of(caller.account.created_at).start), end):
        part = max(start, month.start), min(end, month.end)
        for item, units in (await _used(box, tenures, month, *part)).items():
            rate = box.rates[item]
            charged = charge(units, rate)._asdict()
            lines.append(
                BillLine(month=str(month), item=item, unit=UNITS[item], **vars(rate), **charged)
            )
    return Bill(
        account=caller.account.name,
        since=format_time(start),
        until=format_time(end),
        lines=lines,
        usd=sum((line.usd for line in lines), Decimal("0.00")),
    )


async def _used(
    box: Context, apps: Collection[Tenure], month: Month, start: float, end: float
) -> dict[str, float]:
    usages = (await box.meter.usage([app.id for app in apps], start, end)).values()
    length = month.end - month.start
    held = (max(0, min(end, app.ended) - max(start, app.began)) for app in apps)
    return {
        "instance_hours": sum(usage.awake_seconds for usage in usages) / HOUR,
        "egress": sum(usage.egress_bytes for usage in usages) / GB,
        "storage": sum(usage.storage_byte_seconds for usage in usages) / GB / length,
        "apps": sum(held) / length,
        "memory": sum(usage.memory_byte_seconds for usage in usages) / GB / HOUR,
    }
