"""The rate sheet, and what a month's use costs by it. Money is decimal."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import ROUND_HALF_UP, Decimal
from typing import NamedTuple

from carlos.model.errors import BadInput

GB = 10**9
UNITS = {
    "instance_hours": "hours",
    "egress": "GB",
    "storage": "GB-months",
    "apps": "app-months",
    "memory": "GB-hours",
}
USD_AN_HOUR = Decimal("0.01")
_LARGEST = 10**9
_PLACES = 9


@dataclass(frozen=True)
class Rate:
    price: Decimal = Decimal(0)  # in dollars, for one unit
    free: Decimal = Decimal(0)  # units, in each calendar month


Rates = Mapping[str, Rate]
DEFAULT_RATES: Rates = dict.fromkeys(UNITS, Rate()) | {"instance_hours": Rate(USD_AN_HOUR)}


class Charge(NamedTuple):
    used: Decimal
    billable: Decimal
    usd: Decimal


class Month(NamedTuple):
    start: float
    end: float

    @classmethod
    def of(cls, instant: float) -> "Month":
        day = datetime.fromtimestamp(instant, UTC)
        following = datetime(day.year + day.month // 12, day.month % 12 + 1, 1, tzinfo=UTC)
        return cls(datetime(day.year, day.month, 1, tzinfo=UTC).timestamp(), following.timestamp())

    def __str__(self) -> str:
        return datetime.fromtimestamp(self.start, UTC).strftime("%Y-%m")


def months(start: float, end: float) -> Iterator[Month]:
    while start < end:
        yield (month := Month.of(start))
        start = month.end


def usd_for(units: float | Decimal, price: Decimal, places: int = 2) -> Decimal:
    return (Decimal(f"{units:.9f}") * price).quantize(Decimal(10) ** -places, ROUND_HALF_UP)


def charge(units: float, rate: Rate) -> Charge:
    used = Decimal(f"{units:.9f}")
    billable = max(used - rate.free, Decimal(0))
    return Charge(used, billable, usd_for(billable, rate.price))


def parse_rates(text: str, source: str) -> Rates:
    """Parse a TOML rate sheet. An item that the sheet leaves out keeps its default."""
    try:
        sheet = tomllib.loads(text, parse_float=Decimal)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise BadInput(f"{source} is not TOML: {error}") from None
    rates = dict(DEFAULT_RATES)
    for item, table in sheet.items():
        if item not in UNITS:
            tables = ", ".join(f"[{name}]" for name in UNITS)
            raise BadInput(f"unknown key {item[:80]!r} in {source}", f"expected {tables}")
        if not isinstance(table, dict):
            raise BadInput(f"{item} in {source} is not a table", f"write [{item}], then price = N")
        amounts = {key: _amount(item, key, value, source) for key, value in table.items()}
        rates[item] = Rate(**{"price": rates[item].price, **amounts})
    return rates


def _amount(item: str, key: str, value: object, source: str) -> Decimal:
    name, known = f"{item}.{key[:80]}", ["price"] if item == "instance_hours" else ["price", "free"]
    if key not in known:
        raise BadInput(f"unknown key {name!r} in {source}", f"expected {' or '.join(known)}")
    if isinstance(value, bool) or not isinstance(value, int | Decimal):
        raise BadInput(f"{name} in {source} is not a number", "expected one like 0.02, unquoted")
    amount = Decimal(value)
    if not (amount.is_finite() and 0 <= amount <= _LARGEST and amount == round(amount, _PLACES)):
        raise BadInput(
            f"bad {name} in {source}: {str(amount)[:40]}",
            f"expected a number from 0 to {_LARGEST:,}, with at most {_PLACES} decimal places",
        )
    return abs(amount)  # -0.0
