"""carlos run"""

import sys
from base64 import b64decode, b64encode
from typing import Annotated, Any

import typer

from carlos.cli.client import Client
from carlos.cli.options import App, OneHost
from carlos.model.errors import BadInput

_MOST_INPUT = 512 * 1024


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
