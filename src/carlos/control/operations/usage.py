"""What instances used in a period, what their awake time costs, and the prices of each time."""

import logging
from collections import defaultdict
from decimal import Decimal
from math import inf

from pydantic import BaseModel

from carlos.control.context import Caller, Context, Listing, chosen_instances
from carlos.control.remote_calls import on_every_box
from carlos.db.catalog import keys
from carlos.db.catalog.interface import ABSENT, load, load_all
from carlos.db.meter.meter import Usage
from carlos.model.errors import BadInput
from carlos.model.price_history import ImportedPrices, PriceHistory, Sheet
from carlos.model.prices import DEFAULT_RATES, GB, Month, Rates, usd_for
from carlos.model.records import App, Name, Tenure
from carlos.model.times import HOUR, parse_moment

log = logging.getLogger(__name__)


class UsageRow(BaseModel):
    host: str
    app: str
    id: str
    deleted: bool
    awake_seconds: float
    by_cause: dict[str, float]
    wakes: int
    early_sleeps: int
    requests: int
    egress_bytes: int
    storage_gb_hours: float
    memory_gb_hours: float
    usd: float


async def list_usage(
    box: Context,
    caller: Caller,
    app_name: str | None,
    since: str | None,
    until: str | None,
    host: str | None = None,
) -> Listing[UsageRow]:
    start, end = period(since, until, box.clock.utc())
    return Listing(items=await usage_rows(box, caller, start, end, app_name, host))


async def usage_rows(
    box: Context,
    caller: Caller,
    start: float,
    end: float,
    app_name: str | None = None,
    host: str | None = None,
) -> list[UsageRow]:
    """The usage of one instance, one app, or every instance that the account has had."""
    if app_name is None:
        apps = await living_apps(box, caller)
        names = {app.id: app.name for app in await deleted_apps(box, caller)}
        names |= {app.id: app.name for app in apps}
        records = [record for app in apps for record in box.declared.living(app.id)]
    else:
        app, records = await chosen_instances(box, caller, app_name, host)
        names = {app.id: app.name}
    usages = {record.id: Usage(record.app_id, record.host) for record in records}
    costs: dict[str, Decimal] = defaultdict(Decimal)
    for since, until, rates in (await prices_for(box, caller)).periods(start, end):
        until = min(until, box.clock.utc() + HOUR)
        asked = list(names), since, until, records[0].id if host else None
        heard = dict(await _metered(box, *asked))
        unheard = await box.meters.usage_of_others(heard, *asked) if box.meters else []
        price = rates["instance_hours"].price
        for metered in (*heard.values(), *unheard):
            for instance_id, usage in metered.items():
                usages.setdefault(instance_id, Usage(usage.app_id, usage.host)).add(usage)
                costs[instance_id] += usd_for(usage.awake_seconds / HOUR, price, places=8)
    rows = (_row(box, names[usage.app_id], id, usage, costs[id]) for id, usage in usages.items())
    return sorted(rows, key=lambda row: (row.app, row.host))


@on_every_box
async def _metered(
    box: Context, app_ids: list[str], start: float, end: float, only: str | None
) -> tuple[str, dict[str, Usage]]:
    return box.fleet.me.disk if box.fleet else "", await box.meter.usage(app_ids, start, end, only)


def period(since: str | None, until: str | None, now: float) -> tuple[float, float]:
    """Parse --since and --until. The default is this month so far."""
    end = inf if until is None else parse_moment(until, now)
    start = Month.of(min(now, end - 1)).start if since is None else parse_moment(since, now)
    if start >= end:
        raise BadInput(f"--since {since!r} is not before --until {until!r}")
    return start, end


async def living_apps(box: Context, caller: Caller) -> list[App]:
    names = await load_all(box.catalog, keys.app_name(caller.account.id), Name)
    found = [await load(box.catalog, name.record.key, App) for name in names]
    return [
        stored.record
        for stored in found
        if stored and caller.may_see(caller.account.id, stored.record.id)
    ]


async def deleted_apps(box: Context, caller: Caller) -> list[Tenure]:
    stored = await load_all(box.catalog, keys.tenure(caller.account.id), Tenure)
    return [each.record for each in stored if caller.may_see(caller.account.id, each.record.id)]


def _row(box: Context, app: str, instance_id: str, usage: Usage, usd: Decimal) -> UsageRow:
    return UsageRow(
        host=usage.host,
        app=app,
        id=instance_id,
        deleted=instance_id not in box.declared.instances,
        awake_seconds=usage.awake_seconds,
        by_cause=dict(sorted(usage.by_cause.items(), key=lambda item: -item[1])),
        wakes=usage.wakes,
        early_sleeps=usage.early_sleeps,
        requests=usage.requests,
        egress_bytes=usage.egress_bytes,
        storage_gb_hours=round(usage.storage_byte_seconds / GB / HOUR, 9),
        memory_gb_hours=round(usage.memory_byte_seconds / GB / HOUR, 9),
        usd=float(usd),
    )


async def record_prices(box: Context, rates: Rates | None) -> None:
    """Record the rates with which this box starts. Without any, the last prices hold."""
    name = box.fleet.me.name if box.fleet else ""
    first = PriceHistory(sheets=[Sheet(since=0, rates=dict(rates or DEFAULT_RATES))])
    while True:
        stored = await load(box.catalog, keys.PRICES, PriceHistory)
        history = (stored.record if stored else first).after_start(name, rates, box.clock.utc())
        if (stored and history == stored.record) or await box.catalog.commit(
            conditions=stored.unchanged if stored else {keys.PRICES: ABSENT},
            puts={keys.PRICES: history},
        ):
            break
    if rates and rates != history.current:
        log.warning("another box has set newer prices than this one's --rates, and those hold")


async def price_history(box: Context) -> PriceHistory:
    stored = await load(box.catalog, keys.PRICES, PriceHistory)
    return stored.record if stored else PriceHistory()


async def prices_for(box: Context, caller: Caller) -> PriceHistory:
    history = await price_history(box)
    if old := await load(box.catalog, keys.imported_prices(caller.account.id), ImportedPrices):
        return old.record.history.followed_by(history, old.record.until)
    return history
