"""carlos logs"""

import json as jsonlib
import sys
from typing import Annotated, Any

import typer

from carlos.cli.client import Client
from carlos.cli.options import App, Json, OnlyHost
from carlos.cli.output import say, say_json
from carlos.model.names import plain

_DEFAULT_LINES = 200
_MOST_LINES = 10_000


def logs(
    app: App = None,
    host: OnlyHost = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until Ctrl-C.")] = False,
    since: Annotated[str | None, typer.Option(help="A duration like 1h, or RFC 3339.")] = None,
    grep: Annotated[str, typer.Option(help="Only lines with this text, in any case.")] = "",
    lines: Annotated[
        int | None,
        typer.Option("-n", min=0, max=_MOST_LINES, help="[default: 200, or all with --since]"),
    ] = None,
    json: Json = False,
) -> None:
    """Show the app's output and the box's events in one timeline. Wakes nothing."""
    client = Client()
    route = f"/apps/{client.app_for(host, app)}/logs"
    if lines is None:
        lines = _DEFAULT_LINES if since is None else _MOST_LINES
    query = {"host": host, "since": since, "grep": grep, "limit": lines, "follow": follow}

    def show(row: dict[str, Any]) -> None:
        if json:
            print(jsonlib.dumps(row))
        else:
            say(f"{row['at']} {row['host']} {row['source']:7} {plain(row['text'])}")
        sys.stdout.flush()

    if follow:
        client.follow("GET", route, show, query=query)
    elif json:
        say_json(client.send("GET", route, query=query)["items"])
    else:
        for row in client.send("GET", route, query=query)["items"]:
            show(row)
