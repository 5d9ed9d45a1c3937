"""Records the prices that a box starts with, and looks up those of any time."""

import logging

from carlos.control.context import Caller, Context
from carlos.db.catalog import keys
from carlos.db.catalog.interface import ABSENT, load
from carlos.model.prices import DEFAULT_RATES, ImportedPrices, PriceHistory, Rates, Sheet

log = logging.getLogger(__name__)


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
