"""carlos deploy, ship, promote, rollback, releases and restart"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from carlos.base.project import read_procfile, read_project_file
from carlos.cli.bars import Bars, bars
from carlos.cli.client import Client
from carlos.cli.options import App, AppFilter, Json, OnlyHost
from carlos.cli.output import one_or_many, relative, say, say_rows
from carlos.cli.projects import project_at
from carlos.model import names
from carlos.model.errors import BadInput
from carlos.model.sizes import format_size

_HOSTS_SHOWN = 10

Source = Annotated[Path, typer.Argument(help="A project's directory, or an executable.")]
Target = Annotated[
    str | None,
    typer.Option("--app", "-a", help="The app, created if missing. [default: the project's]"),
]
Version = Annotated[str | None, typer.Option(help="[default: the start of its SHA-256]")]


def deploy(
    path: Source,
    app: Target = None,
    version: Version = None,
    host: Annotated[
        str | None, typer.Option(help="For the app's first instance. [default: APP.DOMAIN]")
    ] = None,
    no_instance: Annotated[bool, typer.Option("--no-instance", help="Create none.")] = False,
) -> None:
    """Ship and promote a release, and wait until it has answered."""
    if host is not None:
        host = names.host_name(host)
    result = _upload("deploy", path, app, version, host=host, instance=not no_instance)
    _say_rolled_out("deployed {app} version {version}", result)
    if not result["answered"]:
        say("it has no instance yet; add one with `carlos instances create --host HOST`")


def ship(path: Source, app: Target = None, version: Version = None) -> None:
    """Store and build a release without running it."""
    release = _upload("releases", path, app, version)
    say(f"shipped {release['app']} version {release['version']}")
    _say_notes(release)


def promote(version: str, app: App = None) -> None:
    """Point the app at a shipped version. Awake instances change now, sleepers when they wake."""
    names.version_name(version)
    client = Client()
    release = client.send("POST", f"/apps/{client.app(app)}/releases/{version}/promote")
    say(f"promoted {release['app']} to version {release['version']}")
    _say_notes(release)


def rollback(
    version: Annotated[str | None, typer.Argument(help="[default: the one before]")] = None,
    app: App = None,
) -> None:
    """Go back to an earlier version, as a deploy would. The data stays as it is."""
    client = Client()
    route = f"/apps/{client.app(app)}/rollback"
    with bars(is_logged=True) as bar:
        result = client.follow("POST", route, bar.hear, query={"version": version})
    _say_rolled_out("rolled {app} back to version {version}", result)


def releases(app: AppFilter = None, json: Json = False) -> None:
    """List the releases that the box has, newest first."""
    client = Client()
    rows = [row for name in client.apps(app) for row in client.items(f"/apps/{name}/releases")]
    if_empty = "no releases yet; add one with `carlos deploy PATH --app NAME`"
    say_rows(rows, json, ["APP", "VERSION", "KIND", "SIZE", "SHIPPED", "CURRENT"], _cells, if_empty)


def restart(app: App = None, host: OnlyHost = None) -> None:
    """Replace the processes of awake instances, as a deploy would, and retry what failed."""
    client = Client()
    rows = client.send("POST", f"/apps/{client.app_for(host, app)}/restart", query={"host": host})
    hosts = [row["host"] for row in rows["items"]]
    if hosts:
        say(f"restarted {one_or_many(hosts)}")
    else:
        say("nothing is awake; a sleeper starts afresh when it wakes")


def _upload(route: str, path: Path, app: str | None, version: str | None, **query: Any) -> Any:
    if version is not None:
        names.version_name(version)
    _check(path)
    client = Client()
    app = _app_for(client, path, app)
    with bars(is_logged=True) as bar, _as_file(path, bar) as file:
        return client.follow(
            "POST",
            f"/apps/{app}/{route}",
            bar.hear,
            query={"version": version, **query},
            content=bar.sending(file),
        )


@contextmanager
def _as_file(path: Path, bar: Bars) -> Iterator[Path]:
    if path.is_dir():
        from carlos.cli.packing import pack

        with tempfile.NamedTemporaryFile(prefix="carlos-") as archive:
            pack(path, Path(archive.name), bar)
            yield Path(archive.name)
    else:
        yield path


def _check(path: Path) -> None:
    if path.is_dir():
        if "web" not in read_procfile(path) | read_project_file(path).processes:
            from carlos.runtime.detection.planning import plan_for

            plan_for(path.resolve(), is_new_app=True)  # so that nothing is uploaded in vain
        return
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise BadInput(f"{str(path)!r} {problem}", "expected a directory or an executable")
    if not os.access(path, os.X_OK):
        raise BadInput(f"{str(path)!r} is not executable", "make it so with chmod +x")
    if path.stat().st_size > names.MAX_RELEASE_BYTES:
        raise BadInput(f"{str(path)!r} is too large", "expected at most 1 GiB")


def _app_for(client: Client, path: Path, given: str | None) -> str:
    """The app that was named, or the token's own app, or that of the project.

    It is never "the only app": that would replace one project with another.
    """
    if given is not None:
        return names.app_name(given)
    if own := client.tokens_app():
        return own
    name = project_at(path.resolve()).app if path.is_dir() else names.app_name_like(path.stem)
    if name and (path.is_dir() or name in client.apps(None)):
        return name
    raise BadInput("name the app with --app", "see `carlos apps list`, or choose a new name")


def _say_rolled_out(headline: str, result: dict[str, Any]) -> None:
    say(headline.format_map(result["release"]))
    answered = result["answered"]
    # Such as a Django that does not allow its host.
    refusal = f" (with status {result['status']})" if (result["status"] or 0) >= 400 else ""
    for instance in answered[:_HOSTS_SHOWN]:
        say(f"it answers at {instance['url']}{refusal}")
    if len(answered) > _HOSTS_SHOWN:
        say(f"and at {len(answered) - _HOSTS_SHOWN} more hosts")
    _say_notes(result)


def _say_notes(result: dict[str, Any]) -> None:
    for change in result.get("changes", ()):
        say(f"carlos.toml: {change}")
    for warning in result["warnings"]:
        say(f"warning: {warning}")


def _cells(row: dict[str, Any]) -> list[object]:
    facts = row["kind"], format_size(row["size"]), relative(row["created_at"])
    return [row["app"], row["version"], *facts, "yes" if row["current"] else None]
