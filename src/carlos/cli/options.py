"""Options that several commands share."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from carlos.base.texts import read_text
from carlos.model.errors import BadInput
from carlos.model.prices import DEFAULT_RATES, Rates, parse_rates

App = Annotated[
    str | None, typer.Option("--app", "-a", help="[default: the project's here, or the only app]")
]
AppFilter = Annotated[str | None, typer.Option("--app", "-a", help="Only this app.")]
Account = Annotated[
    str | None,
    typer.Option(envvar="CARLOS_ACCOUNT", help="For the operator. [default: the token's]"),
]
Host = Annotated[str, typer.Option("--host", help="The instance's host name.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
All = Annotated[bool, typer.Option("--all", help="Every instance of the app.")]
At = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        help="The data as it was then: 10m (ago), 2030-01-31T09:00:00Z, or a UTC date.",
    ),
]
Purge = Annotated[bool, typer.Option("--purge", help="Also destroy the data, for good.")]
KeptId = Annotated[
    str | None,
    typer.Option("--id", help="A deleted instance, from `carlos instances list --deleted`."),
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before destroying data.")]
OneHost = Annotated[
    str | None, typer.Option("--host", help="The instance; may be left out if there is only one.")
]
OnlyHost = Annotated[str | None, typer.Option("--host", help="Only this instance.")]
Moment = Annotated[str | None, typer.Option(help="A duration ago like 7d, a date, or RFC 3339.")]
RateSheet = Annotated[
    Path | None,
    typer.Option("--rates", envvar="CARLOS_RATES", help="A TOML file of prices, from now on."),
]


def confirm(action: str, *, yes: bool) -> None:
    """On a terminal, ask before an action that cannot be undone."""
    if not yes and sys.stdin.isatty() and not typer.confirm(f"{action}?", err=True):
        raise BadInput("nothing was deleted")


def require_one_format(json: bool, csv: bool) -> None:
    if json and csv:
        raise BadInput("expected one of --json and --csv")


def was_typed(context: typer.Context, parameter: str) -> bool:
    """Whether an option was on the command line. A variable may be meant for another command."""
    source = context.get_parameter_source(parameter)
    return source is not None and source.name == "COMMANDLINE"


def read_rates(path: Path | None) -> Rates:
    return DEFAULT_RATES if path is None else parse_rates(read_text(path), path.name)
