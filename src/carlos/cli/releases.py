"""carlos ship, promote and deploy"""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from carlos.cli.client import Client
from carlos.cli.options import App
from carlos.cli.output import say
from carlos.core import names
from carlos.core.errors import BadInput, CarlosError

_HOSTS_SHOWN = 10

Executable = Annotated[Path, typer.Argument(help="An executable: a binary or a #! script.")]
Version = Annotated[str | None, typer.Option(help="[default: the start of its SHA-256]")]


def ship(path: Executable, app: App = None, version: Version = None) -> None:
    """Store a release without running it."""
    _check(path, version)
    client = Client()
    release = _upload(client, f"/apps/{client.app(app)}/releases", path, {"version": version})
    say(f"shipped {release['app']} version {release['version']}")


def promote(version: str, app: App = None) -> None:
    """Point the app at a shipped version. Awake instances change now, sleepers when they wake."""
    names.version_name(version)
    client = Client()
    release = client.send("POST", f"/apps/{client.app(app)}/releases/{version}/promote")
    say(f"promoted {release['app']} to version {release['version']}")


def deploy(
    path: Executable,
    app: App = None,
    version: Version = None,
    host: Annotated[
        str | None, typer.Option(help="For the app's first instance. [default: APP.DOMAIN]")
    ] = None,
    no_instance: Annotated[bool, typer.Option("--no-instance", help="Create none.")] = False,
) -> None:
    """Ship and promote a release, and wait until it has answered."""
    _check(path, version)
    if host is not None:
        host = names.host_name(host)
    client = Client()
    query = {"version": version, "host": host, "instance": not no_instance}
    result = _upload(client, f"/apps/{client.app(app)}/deploy", path, query)

    release, answered = result["release"], result["answered"]
    say(f"deployed {release['app']} version {release['version']}")
    for instance in answered[:_HOSTS_SHOWN]:
        say(f"it answers at {instance['url']}")
    if len(answered) > _HOSTS_SHOWN:
        say(f"and at {len(answered) - _HOSTS_SHOWN} more hosts")
    if not answered:
        say("it has no instance yet; add one with `carlos instances create --host HOST`")
    elif host and all(instance["host"] != host for instance in answered):
        say("--host only names an app's first instance; add others with `carlos instances create`")


def _check(path: Path, version: str | None) -> None:
    if version is not None:
        names.version_name(version)
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise BadInput(f"{str(path)!r} {problem}", "expected the path of an executable")
    if not os.access(path, os.X_OK):
        raise BadInput(f"{str(path)!r} is not executable", "make it so with chmod +x")
    if path.stat().st_size > names.MAX_RELEASE_BYTES:
        raise BadInput(f"{str(path)!r} is too large", "expected at most 1 GiB")


def _upload(client: Client, route: str, path: Path, query: dict[str, Any]) -> Any:
    try:
        with path.open("rb") as file:
            return client.send("POST", route, query=query, content=file)
    except KeyboardInterrupt:
        raise CarlosError("interrupted", "if the upload had finished, the box carries on") from None
