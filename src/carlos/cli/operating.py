"""carlos logs and run"""

import json as jsonlib
import sys
from base64 import b64decode, b64encode
from typing import Annotated, Any

import typer

from carlos.cli.client import Client
from carlos.cli.options import App, Json, OneHost, OnlyHost
from carlos.cli.output import say, say_json
from carlos.model.errors import BadInput
from carlos.model.names import plain

_DEFAULT_LINES = 200
_MOST_LINES = 10_000
_MOST_INPUT = 512 * 1024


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


def run(
    args: Annotated[list[str], typer.Argument(metavar="-- COMMAND [ARGS]...")],
    host: OneHost = None,
    app: App = None,
    stdin: Annotated[bool, typer.Option("--stdin", "-i", help="Pass standard input on.")] = False,
) -> None:
    """Run a command with an instance's release, environment and data, and exit with its status."""
    if stdin and sys.stdin.isatty():
        raise BadInput("a command has no terminal", "give -i a file or a pipe")
    given = sys.stdin.buffer.read(_MOST_INPUT + 1) if stdin else b""
    if len(given) > _MOST_INPUT:
        raise BadInput("standard input is too large", "expected at most 512 KiB")
    client = Client()
    command = {"args": args, "stdin": b64encode(given).decode()}
    result = client.follow("POST", f"/hosts/{client.host(host, app)}/run", _relay, json=command)
    raise typer.Exit(result["status"])


def _relay(news: dict[str, Any]) -> None:
    for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
        if name in news:
            stream.buffer.write(b64decode(news[name]))
            stream.buffer.flush()
