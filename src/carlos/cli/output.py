"""What the commands print. Text from apps and visitors never reaches a terminal raw."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from carlos.model import times
from carlos.model.names import plain, printable

_UNLIMITED_WIDTH = 10_000


def say(line: str) -> None:
    print(printable(line))


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def complain(line: str, app_output: str = "") -> None:
    print(printable(f"carlos: {line}"), *quoted(app_output), sep="\n", file=sys.stderr)


def quoted(app_output: str | None) -> list[str]:
    lines = (app_output or "").splitlines()
    return ["The app's last output:", *(f"  | {plain(x)}" for x in lines)] if lines else []


def one_or_many(hosts: Sequence[str], many: str = "instances") -> str:
    return hosts[0] if len(hosts) == 1 else f"{len(hosts)} {many}"


def relative(moment: str | None) -> str:
    return times.relative(moment, time.time())


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A row with a cell that starts with "! " is shown in red."""
    # Rich is imported late so that commands without a table start faster.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        cells = ["-" if cell in (None, "") else printable(str(cell)) for cell in row]
        alarming = any(cell.startswith("! ") for cell in cells)
        table.add_row(*map(Text, cells), style="bold red" if alarming else None)
    Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH).print(table)


def say_rows(
    rows: list[dict[str, Any]],
    as_json: bool,
    headings: Sequence[str],
    cells: Callable[[dict[str, Any]], Sequence[object]],
    if_empty: str,
) -> None:
    """Print a listing as JSON, or as a table with the `cells` of each row."""
    if as_json:
        say_json(rows)
    elif rows:
        say_table(headings, map(cells, rows))
    else:
        say(if_empty)
