"""An account's bill. Each calendar month has its own lines and its own allowances."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, PlainSerializer

from carlos.control.context import Caller, Context
from carlos.control.operations.usage import (
    UsageRow,
    deleted_apps,
    living_apps,
    period,
    prices_for,
    usage_rows,
)
from carlos.model.prices import GB, UNITS, Month, Rate, charge, months
from carlos.model.records import Tenure
from carlos.model.times import HOUR, format_time

Exact = Annotated[Decimal, PlainSerializer(lambda amount: f"{amount:f}", str, when_used="json")]


class BillLine(BaseModel):
    month: str
    since: str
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
    """The bill's lines for a period within one month, whose usage is `rows`.

    An item has a line for each rate that applied.
    """
    month = Month.of(start)
    apps = [Tenure.of(app, end) for app in await living_apps(box, caller)]
    apps += await deleted_apps(box, caller)
    periods = list((await prices_for(box, caller)).periods(start, end))
    parts: dict[str, list[_Part]] = {item: [] for item in UNITS}
    for since, until, rates in periods:
        if len(periods) > 1:
            rows = await usage_rows(box, caller, since, until)
        for item, units in _used(rows, apps, since, until).items():
            if not parts[item] or parts[item][-1].rate != rates[item]:
                parts[item].append(_Part(since, rates[item]))
            parts[item][-1].units += units
    return [line for item in UNITS for line in _lines(month, item, parts[item])]


@dataclass
class _Part:
    since: float
    rate: Rate
    units: float = 0


def _used(rows: list[UsageRow], apps: list[Tenure], start: float, end: float) -> dict[str, float]:
    month = Month.of(start)
    length = month.end - month.start
    return {
        "instance_hours": sum(row.awake_seconds for row in rows) / HOUR,
        "egress": sum(row.egress_bytes for row in rows) / GB,
        "storage": sum(row.storage_gb_hours for row in rows) * HOUR / length,
        "apps": sum(max(0, min(end, app.ended) - max(start, app.began)) for app in apps) / length,
        "memory": sum(row.memory_gb_hours for row in rows),
    }


def _lines(month: Month, item: str, parts: list[_Part]) -> Iterator[BillLine]:
    """One item's lines for a month. A new rate does not renew the month's allowance."""
    had_free = Decimal(0)
    for part in parts:
        rate = Rate(part.rate.price, max(part.rate.free - had_free, Decimal(0)))
        charged = charge(part.units, rate)
        had_free += charged.used - charged.billable
        yield BillLine(
            month=str(month),
            since=format_time(part.since),
            item=item,
            unit=UNITS[item],
            **vars(rate),
            **charged._asdict(),
        )
