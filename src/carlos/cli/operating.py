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
from carlos.cli.bars import bars
from carlos.cli.client import Client
from carlos.cli.options import All, App, Json, OneHost, OnlyHost
from carlos.cli.output import complain, say, say_json
from carlos.model.errors import BadInput, CarlosError
from carlos.model.names import plain

_DEFAULT_LINES = 200
_MOST_LINES = 10_000
_MOST_INPUT = 512 * 1024
_NOT_FOUND = 127
_INTERRUPTED = 130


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
    everyone: All = False,
    parallel: Annotated[
        int | None, typer.Option(min=1, max=64, help="With --all: how many at once. [default: 4]")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="With --all: print JSON.")] = False,
) -> None:
    """Run a command with an instance's release, environment and data, and exit with its status.

    With --all, sleepers go back to sleep after it, and the status is 1 if it failed on any.
    """
    if everyone and (host is not None or tty):
        raise BadInput("--all cannot be used with --host or --tty")
    if (parallel or json) and not everyone:
        raise BadInput("--parallel and --json mean nothing without --all")
    if tty is None:
        tty = sys.stdin.isatty() and sys.stdout.isatty() and not everyone
    given = sys.stdin.buffer.read(_MOST_INPUT + 1) if stdin and not tty else b""
    if len(given) > _MOST_INPUT:
        raise BadInput("standard input is too large", "expected at most 512 KiB")
    client = Client()
    command: dict[str, object] = {"args": args, "stdin": b64encode(given).decode()}
    command |= {"terminal": terminal.settings()} if tty else {}
    command |= {"parallel": parallel} if parallel else {}
    if everyone:
        status = _run_on_all(client, client.app(app), command, json)
    else:
        status = _run_on_one(client, f"/hosts/{client.host(host, app)}", command)
    if not (stdin or tty) and terminal.has_unread_input():
        complain("warning: the command did not get standard input; to pass it on, use `run -i`")
    if status == _NOT_FOUND and len(args) == 1 and " " in args[0]:
        complain(f"for a line of shell, use: carlos run -- bash -c {shlex.quote(args[0])}")
    raise typer.Exit(status)


def _run_on_one(client: Client, route: str, command: dict[str, object]) -> int:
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
            return int(client.follow("POST", f"{route}/run", hear, json=command)["status"])


@contextmanager
def _explaining_an_older_box() -> Iterator[None]:
    try:
        yield
    except CarlosError as error:
        if error.message != "bad 'body.terminal'":
            raise
        raise BadInput("an older box has no terminals", "upgrade it, or pass -T") from None


def _run_on_all(client: Client, app: str, command: dict[str, object], json: bool) -> int:
    outcomes: list[dict[str, Any]] = []

    def hear(news: dict[str, Any]) -> None:
        done, total = news.pop("done"), news.pop("total")
        bar.show(f"running on {total:,} instances", done, total)
        if "host" in news:
            outcomes.append(news if json else _say_output(news))

    with bars(is_logged=True) as bar:
        try:
            client.follow("POST", f"/apps/{app}/run", hear, json=command)
        except KeyboardInterrupt:
            _say_summary(outcomes)
            complain("interrupted; the commands under way are stopped, and no more begin")
            raise typer.Exit(_INTERRUPTED) from None
    if json:
        say_json(sorted(outcomes, key=lambda outcome: outcome["host"]))
    return int(_say_summary(outcomes))


def _say_output(outcome: dict[str, Any]) -> dict[str, Any]:
    """Print an instance's output with its host before each line, and return the rest."""
    host = outcome["host"]
    for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
        for line in outcome.pop(name).splitlines():
            print(f"{host}: {plain(line)}", file=stream)
        stream.flush()
    for warning in outcome["warnings"]:
        complain(f"warning: {host}: {warning}")
    return outcome


def _say_summary(outcomes: list[dict[str, Any]]) -> bool:
    """Returns whether any has failed."""
    failed = sorted((one for one in outcomes if one["status"] != 0), key=lambda one: one["host"])
    for one in failed:
        how = one["failure"] or f"exited with status {one['status']}"
        complain(f"{one['host']}: {how}")
    count = f"{len(outcomes):,} instance{'s' * (len(outcomes) != 1)}"
    complain(f"it failed on {len(failed):,} of {count}" if failed else f"it succeeded on {count}")
    return bool(failed)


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
