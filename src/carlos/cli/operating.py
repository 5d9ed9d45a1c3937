"""carlos logs and run"""

import json as jsonlib
import shlex
import sys
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any

import typer

from carlos.cli import terminal
from carlos.cli.client import Client
from carlos.cli.options import App, Json, OneHost, OnlyHost
from carlos.cli.output import complain, say, say_json
from carlos.model.errors import BadInput, CarlosError
from carlos.model.names import plain

_DEFAULT_LINES = 200
_MOST_LINES = 10_000
_MOST_INPUT = 512 * 1024
_NOT_FOUND = 127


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
    requests: Annotated[
        bool, typer.Option("--requests", help="Show the requests that the edge saw instead.")
    ] = False,
    json: Json = False,
) -> None:
    """Show the app's output and the box's events in one timeline. Wakes nothing."""
    client = Client()
    route = f"/apps/{client.app_for(host, app)}/{'requests' if requests else 'logs'}"
    if lines is None:
        lines = _DEFAULT_LINES if since is None else _MOST_LINES
    query = {"host": host, "since": since, "grep": grep, "limit": lines, "follow": follow}
    if requests:
        _show_requests(client, route, query, json)
        return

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
    tty: Annotated[
        bool | None,
        typer.Option("--tty/--no-tty", "-t/-T", help="Give it a terminal. [default: if in one]"),
    ] = None,
) -> None:
    """Run a command with an instance's release, environment and data, and exit with its status."""
    if tty is None:
        tty = sys.stdin.isatty() and sys.stdout.isatty()
    given = sys.stdin.buffer.read(_MOST_INPUT + 1) if stdin and not tty else b""
    if len(given) > _MOST_INPUT:
        raise BadInput("standard input is too large", "expected at most 512 KiB")
    client = Client()
    route = f"/hosts/{client.host(host, app)}"
    command: dict[str, object] = {"args": args, "stdin": b64encode(given).decode()}
    command |= {"terminal": terminal.settings()} if tty else {}
    with ExitStack() as joining:

        def hear(news: dict[str, Any]) -> None:
            if "terminal" in news:
                path = f"{route}/terminals/{news['terminal']}"
                joining.enter_context(terminal.joined(client, path))
            if "warning" in news:
                complain(f"warning: {news['warning']}")
            for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
                if name in news:
                    stream.buffer.write(b64decode(news[name]))
                    stream.buffer.flush()

        with _explaining_an_older_box():
            result = client.follow("POST", f"{route}/run", hear, json=command)
    if not (stdin or tty) and terminal.has_unread_input():
        complain("warning: the command did not get standard input; to pass it on, use `run -i`")
    if result["status"] == _NOT_FOUND and len(args) == 1 and " " in args[0]:
        complain(f"for a line of shell, use: carlos run -- bash -c {shlex.quote(args[0])}")
    raise typer.Exit(result["status"])


@contextmanager
def _explaining_an_older_box() -> Iterator[None]:
    try:
        yield
    except CarlosError as error:
        if error.message != "bad 'body.terminal'":
            raise
        raise BadInput("an older box has no terminals", "upgrade it, or pass -T") from None


def _show_requests(client: Client, route: str, query: dict[str, Any], json: bool) -> None:
    follow, query = query["follow"], query | {"follow": None}
    while True:
        page = client.send("GET", route, query=query)
        if json and not follow:
            return say_json(page["items"])
        for row in page["items"]:
            words = f"{row['method']} {row['path']} {row['status']} {row['seconds']:.3f}s"
            line = f"{row['at']} {row['host']} {words}{' woke' * row['woke']} {row['user_agent']}"
            say(jsonlib.dumps(row) if json else line.rstrip())
        sys.stdout.flush()
        if not follow:
            return None
        query |= {"after": page["next"], "limit": _MOST_LINES}
        time.sleep(1)
