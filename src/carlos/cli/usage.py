"""carlos usage and bill"""

import csv as csvlib
import sys
from collections import Counter
from decimal import Decimal
from typing import Annotated, Any

import typer

from carlos.cli.client import Client
from carlos.cli.options import Account, AppFilter, Json, Moment
from carlos.cli.output import say, say_json, say_table
from carlos.model.errors import BadInput
from carlos.model.sizes import format_size
from carlos.model.times import roughly

_COLUMNS = ["app", "host", "id", "awake_seconds", "wakes", "requests", "egress_bytes"]
_LAST_COLUMNS = ["storage_gb_hours", "memory_gb_hours"]
_BILL_COLUMNS = ["month", "item", "unit", "used", "free", "billable", "price", "usd", "since"]
_CAUSES_SHOWN = 3

Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]


def usage(
    app: AppFilter = None,
    account: Account = None,
    since: Moment = None,
    until: Moment = None,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Show how long each instance was awake, why, and what that costs. This month by default."""
    _require_one_format(json, csv)
    client = Client(account)
    route = "/usage" if app is None else f"/apps/{client.app(app)}/usage"
    rows = client.send("GET", route, query={"since": since, "until": until})["items"]
    if json:
        say_json(rows)
    elif csv:
        _say_usage_csv(rows)
    elif rows:
        say_table(["HOST", "AWAKE", "WAKES", "REQUESTS", "EGRESS", "USD", "WHY"], map(_cells, rows))
        say(f"in all: ${sum(row['usd'] for row in rows):,.2f} for awake time")
    else:
        say("no instances")


def bill(
    account: Account = None,
    since: Moment = None,
    until: Moment = None,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Price all that the account used, at the prices of the time. This month by default."""
    _require_one_format(json, csv)
    answer = Client(account).send("GET", "/bill", query={"since": since, "until": until})
    if json:
        say_json(answer)
    elif csv:
        lines = ([line[column] for column in _BILL_COLUMNS] for line in answer["lines"])
        csvlib.writer(sys.stdout).writerows([_BILL_COLUMNS, *lines])
    else:
        headings = ["MONTH", "ITEM", "USED", "FREE", "BILLABLE", "PRICE", "USD"]
        counts = Counter((line["month"], line["item"]) for line in answer["lines"])
        rows = (_bill_cells(one, counts[one["month"], one["item"]] > 1) for one in answer["lines"])
        say_table(headings, rows)
        total, period = Decimal(answer["usd"]), f"{answer['since']} to {answer['until']}"
        say(f"{answer['account']} owes ${total:,} for {period}")


def _require_one_format(json: bool, csv: bool) -> None:
    if json and csv:
        raise BadInput("expected one of --json and --csv")


def _cells(row: dict[str, Any]) -> list[object]:
    seconds = row["awake_seconds"]
    largest = list(row["by_cause"].items())[:_CAUSES_SHOWN]
    why = ", ".join(f"{n / seconds:.0%} {cause}" for cause, n in largest if n >= seconds / 200)
    why += f"; put to sleep early {row['early_sleeps']:,}x" * bool(row["early_sleeps"])
    counts = f"{row['wakes']:,}", f"{row['requests']:,}", format_size(row["egress_bytes"])
    host = row["host"] + " (deleted)" * row["deleted"]
    return [host, roughly(seconds), *counts, f"{row['usd']:.4f}", why]


def _bill_cells(line: dict[str, str], is_split: bool) -> list[object]:
    used, billable = (f"{Decimal(line[name]):,.6f}" for name in ("used", "billable"))
    free = f"{round(Decimal(line['free']), 6).normalize():,f}"
    amounts = f"{used} {line['unit']}", free, billable, line["price"], line["usd"]
    item = f"{line['item']} from {line['since']}" if is_split else line["item"]
    return [line["month"], item, *amounts]


def _say_usage_csv(rows: list[dict[str, Any]]) -> None:
    """Print usage as CSV. It needs no escaping, as no name can begin like a spreadsheet formula."""
    causes = sorted({cause for row in rows for cause in row["by_cause"]})
    writer = csvlib.writer(sys.stdout)
    writer.writerow(
        [
            *_COLUMNS,
            "usd",
            *(f"seconds: {cause}" for cause in causes),
            *_LAST_COLUMNS,
            "early_sleeps",
        ]
    )
    for row in rows:
        seconds = (row["by_cause"].get(cause, 0) for cause in causes)
        last = [*(f"{row[column]:.9f}" for column in _LAST_COLUMNS), row["early_sleeps"]]
        writer.writerow(
            [*(row[column] for column in _COLUMNS), f"{row['usd']:.8f}", *seconds, *last]
        )
