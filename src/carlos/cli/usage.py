"""carlos usage"""

import csv as csvlib
import sys
from typing import Annotated, Any

import typer

from carlos.cli.client import Client
from carlos.cli.options import AppFilter, Json
from carlos.cli.output import say, say_json, say_table
from carlos.core.durations import roughly
from carlos.core.errors import BadInput
from carlos.core.sizes import format_size

_COLUMNS = ["app", "host", "id", "awake_seconds", "wakes", "requests", "egress_bytes"]
_CAUSES_SHOWN = 3

Moment = Annotated[str | None, typer.Option(help="A duration ago like 7d, or RFC 3339.")]


def usage(
    app: AppFilter = None,
    since: Moment = None,
    until: Moment = None,
    json: Json = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show how long each instance was awake, why, and what that costs. This month by default."""
    if json and csv:
        raise BadInput("expected one of --json and --csv")
    client, query = Client(), {"since": since, "until": until}
    pages = (client.send("GET", f"/apps/{name}/usage", query=query) for name in client.apps(app))
    rows = [row for page in pages for row in page["items"]]
    if json:
        say_json(rows)
    elif csv:
        _say_csv(rows)
    elif rows:
        say_table(["HOST", "AWAKE", "WAKES", "REQUESTS", "EGRESS", "USD", "WHY"], map(_cells, rows))
        say(f"in all: ${sum(row['usd'] for row in rows):,.2f}")
    else:
        say("no instances")


def _cells(row: dict[str, Any]) -> list[object]:
    seconds = row["awake_seconds"]
    largest = list(row["by_cause"].items())[:_CAUSES_SHOWN]
    why = ", ".join(f"{n / seconds:.0%} {cause}" for cause, n in largest if n >= seconds / 200)
    counts = f"{row['wakes']:,}", f"{row['requests']:,}", format_size(row["egress_bytes"])
    return [row["host"], roughly(seconds), *counts, f"{row['usd']:.4f}", why]


def _say_csv(rows: list[dict[str, Any]]) -> None:
    """No name can begin with a sign that a spreadsheet takes for a formula."""
    causes = sorted({cause for row in rows for cause in row["by_cause"]})
    writer = csvlib.writer(sys.stdout)
    writer.writerow([*_COLUMNS, "usd", *(f"seconds: {cause}" for cause in causes)])
    for row in rows:
        seconds = (row["by_cause"].get(cause, 0) for cause in causes)
        writer.writerow([*(row[column] for column in _COLUMNS), f"{row['usd']:.8f}", *seconds])
