"""carlos db query"""

import csv as csvlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any

import typer

from carlos.cli.client import Client
from carlos.cli.options import All, App, Csv, Json, OneHost, require_one_format
from carlos.cli.output import complain, say, say_json, say_table
from carlos.model.errors import BadInput, CarlosError
from carlos.model.names import printable

_STARTS_OF_A_FORMULA = ("=", "+", "-", "@")


def query(
    sql: Annotated[str, typer.Argument(metavar="SQL", help="One statement that only reads.")],
    app: App = None,
    host: OneHost = None,
    everyone: All = False,
    database: Annotated[
        str | None, typer.Option(metavar="PATH", help="Another one in the data directory.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="Rows of each instance.")] = 1000,
    timeout: Annotated[str, typer.Option(help="For each instance.")] = "5s",
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Run a read-only SQL statement on one instance or on all. Wakes nothing."""
    require_one_format(json, csv)
    if everyone and host is not None:
        raise BadInput("expected one of --host and --all")
    client = Client()
    host = None if everyone else client.host(host, app)
    body = {"sql": sql, "host": host, "database": database, "limit": limit, "timeout": timeout}
    rows: list[dict[str, Any]] = []
    columns = {"host": None}
    failures: dict[str, list[str]] = defaultdict(list)

    def hear(news: dict[str, Any]) -> None:
        if "failure" in news:
            failures[news["failure"]].append(news["host"])
            return
        names = _distinct(("host", *news["columns"]))
        columns.update(dict.fromkeys(names))  # versions may differ in their columns
        rows.extend(dict(zip(names, (news["host"], *row), strict=True)) for row in news["rows"])

    result = client.follow("POST", f"/apps/{client.app_for(host, app)}/query", hear, json=body)
    rows.sort(key=lambda row: row["host"])
    table = ([row.get(name) for name in columns] for row in rows)
    if json:
        say_json(rows)
    elif csv:
        csvlib.writer(sys.stdout).writerows(map(_as_cell, row) for row in (columns, *table))
    elif rows:
        say_table(list(columns), table, is_data=True)
    elif not failures:
        say("no rows")
    for failure, hosts in failures.items():
        complain(f"{', '.join(sorted(hosts))}: {failure}")
    if failures and everyone:
        raise CarlosError(f"it failed on {result['failed']:,} of {result['instances']:,} instances")
    raise typer.Exit(bool(failures))


@cache
def _distinct(names: Sequence[str]) -> list[str]:
    """These names, with a number after each that has come before."""
    found: dict[str, None] = {}
    for name in names:
        candidate, number = name, 1
        while candidate in found:
            number += 1
            candidate = f"{name}_{number}"
        found[candidate] = None
    return list(found)


def _as_cell(value: object) -> object:
    """A value for CSV. Text that a spreadsheet would run gets an apostrophe before it."""
    if not isinstance(value, str):
        return value
    if sys.stdout.isatty():
        value = printable(value)
    is_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(_STARTS_OF_A_FORMULA)
    return f"'{value}" if is_formula else value
