"""carlos forecast"""

import time
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer

from carlos.cli.client import Client
from carlos.cli.options import App, Json, OnlyHost, read_rates, was_typed
from carlos.cli.output import complain, say, say_json
from carlos.model.awake_time import Job
from carlos.model.cron import Cron
from carlos.model.errors import BadInput
from carlos.model.forecast import outlook, percent
from carlos.model.schedules import MAX_SCHEDULES, Every, Rhythm
from carlos.model.times import parse_duration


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
