"""carlos usage, bill, capacity and forecast"""

import csv as csvlib
import sys
import time
from collections import Counter
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer

from carlos.cli.client import Client
from carlos.cli.options import (
    Account,
    App,
    AppFilter,
    Csv,
    Json,
    Moment,
    OnlyHost,
    read_rates,
    require_one_format,
    was_typed,
)
from carlos.cli.output import complain, say, say_json, say_table
from carlos.model.awake_time import Job
from carlos.model.errors import BadInput
from carlos.model.forecast import outlook, percent
from carlos.model.schedules import MAX_SCHEDULES, Cron, Every, Rhythm
from carlos.model.sizes import format_size
from carlos.model.times import DAY, format_duration, parse_duration, parse_time, roughly

_COLUMNS = ["app", "host", "id", "awake_seconds", "wakes", "requests", "egress_bytes"]
_LAST_COLUMNS = ["storage_gb_hours", "memory_gb_hours"]
_BILL_COLUMNS = ["month", "item", "unit", "used", "free", "billable", "price", "usd", "since"]
_CAUSES_SHOWN = 3

_MARKS = {"always_on": "always on", "answers_202": "answers 202", "uses_next_due": "uses next-due"}


def usage(
    app: AppFilter = None,
    account: Account = None,
    since: Moment = None,
    until: Moment = None,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Show how long each instance was awake, why, and what that costs. This month by default."""
    require_one_format(json, csv)
    client = Client(account)
    route = "/usage" if app is None else f"/apps/{client.app(app)}/usage"
    rows = client.send("GET", route, query={"since": since, "until": until})["items"]
    if json:
        say_json(rows)
    elif csv:
        _say_usage_csv(rows)
    elif rows:
        say_table(
            ["HOST", "AWAKE", "WAKES", "REQUESTS", "EGRESS", "USD", "WHY"], map(_usage_cells, rows)
        )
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
    require_one_format(json, csv)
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


def _usage_cells(row: dict[str, Any]) -> list[object]:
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


def capacity(
    idle: Annotated[str | None, typer.Option(help="The window to try, like 90s.")] = None,
    since: Moment = None,
    json: Json = False,
) -> None:
    """Replay the last 30 days under the present window and under another."""
    answer = Client().send("GET", "/v1/capacity", query={"idle": idle, "since": since})
    if json:
        return say_json(answer)
    if not (rows := answer["instances"]):
        return say("no instances")
    sides = ["present"] if idle is None else ["present", "proposed"]
    windows = " -> ".join(format_duration(answer[side]["window_seconds"]) for side in sides)
    length = parse_time(answer["until"]) - parse_time(answer["since"])
    say(f"replayed the last {roughly(length)} with a window of {windows}")
    headings = ["HOST", "CLASS", "HOURS A DAY", "WAKES A DAY", "NOTE"]
    say_table(headings, (_capacity_cells(row, sides) for row in rows))
    print()
    headings = ["WINDOW", "PEAK AWAKE", "PEAK MEMORY", "HOURS A DAY", "WAKES A DAY", "USD A MONTH"]
    say_table(headings, (_total_cells(answer[side]) for side in sides))
    if suspending := answer.get("with_suspension"):
        saving = answer["present"]["usd_per_month"] - suspending["usd_per_month"]
        effect = f"saves ${saving:,.2f}" if saving >= 0 else f"costs ${-saving:,.2f} more"
        say(
            f"with that window and `apps set --sleep suspend`, it would be "
            f"{suspending['hours_per_day']:,.1f} hours a day, which {effect} a month"
        )
    if count := answer.get("suspended"):
        memory = format_size(answer["suspended_memory_bytes"])
        say(f"{count:,} suspended now, with {memory} of memory besides those peaks")
    if any(row["answers_202"] or row["uses_next_due"] for row in rows):
        say("an app that answers 202 or uses next-due may work on after it has answered, and a")
        say("shorter window could stop it before that work is done")
    if length < DAY:
        say("less than a day was replayed, so the daily figures are rough")
    return None


def _capacity_cells(row: dict[str, Any], sides: list[str]) -> list[object]:
    hours = " -> ".join(f"{row[side]['hours_per_day']:.2f}" for side in sides)
    wakes = " -> ".join(f"{row[side]['wakes_per_day']:,.1f}" for side in sides)
    marks = ", ".join(words for name, words in _MARKS.items() if row[name])
    return [row["host"], row[sides[-1]]["class"], hours, wakes, marks]


def _total_cells(totals: dict[str, Any]) -> list[object]:
    return [
        format_duration(totals["window_seconds"]),
        totals["peak_awake"],
        format_size(totals["peak_memory_bytes"]),
        f"{totals['hours_per_day']:,.1f}",
        f"{totals['wakes_per_day']:,.0f}",
        f"{totals['usd_per_month']:,.2f}",
    ]


def forecast(
    context: typer.Context,
    app: App = None,
    host: OnlyHost = None,
    idle: Annotated[str | None, typer.Option(help="The window; with it, no box is needed.")] = None,
    every: Annotated[list[str] | None, typer.Option(help="With --idle; repeatable.")] = None,
    cron: Annotated[list[str] | None, typer.Option(help="With --idle; repeatable.")] = None,
    tz: Annotated[str | None, typer.Option(help="For --cron. [default: UTC]")] = None,
    rates: Annotated[
        Path | None,
        typer.Option(
            envvar="CARLOS_RATES",
            help="With --idle: a TOML file of prices. An app's forecast has the box's.",
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Say how much schedules keep an instance awake with no visitors, and what that costs."""
    if idle is not None and app is None and host is None:
        if tz and not cron:
            complain("warning: --tz means nothing without --cron")
        price = read_rates(rates)["instance_hours"].price
        result = _of_rhythms(parse_duration(idle), every or [], cron or [], tz, price)
    elif idle is None and not (every or cron or tz):
        if was_typed(context, "rates"):
            raise BadInput(
                "--rates means nothing without --idle",
                "an app's forecast has the box's prices, from `carlos serve --rates`",
            )
        client = Client()
        route = f"/apps/{client.app_for(host, app)}/forecast"
        result = client.send("GET", route, query={"host": host})
    else:
        raise BadInput("expected either --idle with --every and --cron, or --app or --host")
    if json:
        say_json(result)
    else:
        say_forecast("with no visitors", result)


def say_forecast(heading: str, result: dict[str, Any]) -> None:
    count, wakes = result["instances"], f"{result['wakes_per_day']:,g}"
    say(
        f"{heading}: awake {percent(result['awake_share'])} of the time; "
        f"{f'for {count:,} instances, ' if count > 1 else ''}"
        f"{wakes} wake{'s' * (wakes != '1')} a day, {result['hours_per_month']:,.1f} hours "
        f"and ${result['usd_per_month']:,.2f} a month"
    )
    for line in result["advice"]:
        say(f"  {line}")


def _of_rhythms(
    window: int, every: list[str], cron: list[str], tz: str | None, price: Decimal
) -> dict[str, Any]:
    if len(every) + len(cron) > MAX_SCHEDULES:
        raise BadInput("too many schedules", f"expected at most {MAX_SCHEDULES}")
    now = time.time()
    rhythms: list[Rhythm] = [Every(parse_duration(interval)) for interval in every]
    rhythms += [Cron.parse(line, tz, now) for line in cron]
    jobs = [Job(f"'{rhythm}'", rhythm) for rhythm in rhythms]
    return asdict(outlook([jobs], window, now, price=price))
