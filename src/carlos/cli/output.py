"""What the commands print. Text from apps and visitors never reaches a terminal raw."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from carlos.model import times
from carlos.model.names import plain, printable

_MOST_LAID_OUT = 300  # rows; more are printed plainly, which is much faster


def say(line: str) -> None:
    print(printable(line))


def say_json(value: Any) -> None:
    """Print JSON. A long list gets a line for each row, as indenting is slow."""
    if isinstance(value, list) and len(value) > _MOST_LAID_OUT:
        print("[", ",\n".join(f"  {json.dumps(row)}" for row in value), "]", sep="\n")
    else:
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


def say_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, is_data: bool = False
) -> None:
    """Print a table. On a terminal, a row with a cell that starts with "! " is shown in red.

    An app's data has no such marks, and its empty text differs from NULL.
    """
    blanks: dict[object, str] = {None: "NULL", "": ""} if is_data else {None: "-", "": "-"}
    table = [
        [printable(blanks[cell] if cell in (None, "") else str(cell)) for cell in row]
        for row in (headings, *rows)
    ]
    if sys.stdout.isatty() and len(table) <= _MOST_LAID_OUT:
        _say_folded(table, has_marks=not is_data)
        return
    widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
    lines = (
        "  ".join(
            cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)
        )
        for row in table
    )
    print("\n".join(map(str.rstrip, lines)))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _say_folded(table: list[list[str]], *, has_marks: bool) -> None:
    """Fit a table to the terminal."""
    # Rich is imported late so that commands without a table start faster.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    shown = Table(box=None, pad_edge=False)
    for heading in table[0]:
        shown.add_column(Text(heading), overflow="fold")
    for cells in table[1:]:
        is_alarming = has_marks and any(cell.startswith("! ") for cell in cells)
        shown.add_row(*map(Text, cells), style="bold red" if is_alarming else None)
    Console().print(shown)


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
