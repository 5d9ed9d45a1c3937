"""carlos capacity"""

from typing import Annotated, Any

import typer

from carlos.cli.client import Client
from carlos.cli.options import Json, Moment
from carlos.cli.output import say, say_json, say_table
from carlos.model.sizes import format_size
from carlos.model.times import DAY, format_duration, parse_time, roughly

_MARKS = {"always_on": "always on", "answers_202": "answers 202", "uses_next_due": "uses next-due"}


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
    say_table(headings, (_cells(row, sides) for row in rows))
    print()
    headings = ["WINDOW", "PEAK AWAKE", "PEAK MEMORY", "HOURS A DAY", "WAKES A DAY", "USD A MONTH"]
    say_table(headings, (_totals(answer[side]) for side in sides))
    if any(row["answers_202"] or row["uses_next_due"] for row in rows):
        say("an app that answers 202 or uses next-due may work on after it has answered, and a")
        say("shorter window could stop it before that work is done")
    if length < DAY:
        say("less than a day was replayed, so the daily figures are rough")
    return None


def _cells(row: dict[str, Any], sides: list[str]) -> list[object]:
    hours = " -> ".join(f"{row[side]['hours_per_day']:.2f}" for side in sides)
    wakes = " -> ".join(f"{row[side]['wakes_per_day']:,.1f}" for side in sides)
    marks = ", ".join(words for name, words in _MARKS.items() if row[name])
    return [row["host"], row[sides[-1]]["class"], hours, wakes, marks]


def _totals(totals: dict[str, Any]) -> list[object]:
    return [
        format_duration(totals["window_seconds"]),
        totals["peak_awake"],
        format_size(totals["peak_memory_bytes"]),
        f"{totals['hours_per_day']:,.1f}",
        f"{totals['wakes_per_day']:,.0f}",
        f"{totals['usd_per_month']:,.2f}",
    ]
