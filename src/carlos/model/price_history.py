"""The rate sheets that a box or a fleet has had, and when each applied.

This is apart from `prices`, which every command imports, because loading pydantic is slow.
"""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from pydantic import Field

from carlos.model.prices import DEFAULT_RATES, Rate, Rates
from carlos.model.records import Record


class Sheet(Record):
    since: float
    rates: dict[str, Rate]


class PricedPeriod(NamedTuple):
    start: float
    end: float
    rates: Rates


class PriceHistory(Record):
    # Oldest first. The first also prices what was used before prices were recorded.
    sheets: list[Sheet] = Field([Sheet(since=0, rates=dict(DEFAULT_RATES))])
    given: dict[str, dict[str, Rate]] = Field({})  # by box: its --rates at its last start

    @property
    def current(self) -> Rates:
        return self.sheets[-1].rates

    @property
    def changes(self) -> list[float]:
        return [sheet.since for sheet in self.sheets[1:]]

    def periods(self, start: float, end: float) -> Iterator[PricedPeriod]:
        """Divides the time from `start` to `end` wherever the prices changed."""
        begins, ends = [-inf, *self.changes], [*self.changes, inf]
        for sheet, began, ended in zip(self.sheets, begins, ends, strict=True):
            if began < ended and start < ended and (began < end or began <= start):
                yield PricedPeriod(max(start, began), min(end, ended), sheet.rates)

    def after_start(self, box: str, rates: Rates | None, now: float) -> "PriceHistory":
        """The history once a box has started with these rates.

        A box that only restarts with its old sheet does not undo another box's new one.
        """
        if rates is None:
            return self.but(given={name: old for name, old in self.given.items() if name != box})
        sheets = self.sheets
        if rates not in (self.current, self.given.get(box)):
            sheets = [*sheets, Sheet(since=max(now, sheets[-1].since), rates=dict(rates))]
        return self.but(sheets=sheets, given=self.given | {box: dict(rates)})

    def followed_by(self, later: "PriceHistory", moment: float) -> "PriceHistory":
        """These prices until `moment`, and those of `later` from then on."""
        periods = [*self.periods(0, moment), *later.periods(moment, inf)]
        return PriceHistory(sheets=[Sheet(since=p.start, rates=dict(p.rates)) for p in periods])


class ImportedPrices(Record):
    """What an account was charged on its single box, until that was imported into the fleet."""

    history: PriceHistory
    until: float
