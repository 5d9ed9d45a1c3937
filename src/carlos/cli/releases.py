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
from carlos.model.errors import BadInput, CarlosError
from carlos.model.sizes import format_size

_HOSTS_SHOWN = 10

Source = Annotated[Path, typer.Argument(help="A project's directory, or an executable.")]
Target = Annotated[
    str | None,
    typer.Option("--app", "-a", help="The app, created if missing. [default: the project's]"),
]
Only = Annotated[
    list[str] | None, typer.Option(metavar="HOST", help="This instance alone. Repeatable.")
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
    only: Only = None,
) -> None:
    """Ship and promote a release, and wait until it has answered.

    With --only, those instances are pinned to it, and the others stay as they are.
    """
    if only:
        if host is not None:
            raise BadInput("--host means nothing with --only")
        named = app or (read_project_file(path).app if path.is_dir() else None)
        result = _upload("deploy", path, _app_of(Client(), only, named), version, only=only)
        _say_changed_alone(result)
        say(f"to give it to all: carlos promote {_version_and_app(result['release'])}")
        return
    if host is not None:
        host = names.host_name(host)
    result = _upload("deploy", path, app, version, host=host, instance=not no_instance)
    _say_rolled_out("deployed {app} version {version}", result)
    if not (result["answered"] or result.get("pinned")):
        say("it has no instance yet; add one with `carlos instances create --host HOST`")


def ship(path: Source, app: Target = None, version: Version = None) -> None:
    """Store and build a release without running it."""
    release = _upload("releases", path, app, version)
    say(f"shipped {release['app']} version {release['version']}")
    _say_notes(release)


def promote(version: str, app: App = None) -> None:
    """Give a shipped version to all instances, and end the pins. Sleepers change as they wake."""
    names.version_name(version)
    client = Client()
    release = client.send("POST", f"/apps/{client.app(app)}/releases/{version}/promote")
    say(f"promoted {release['app']} to version {release['version']}")
    if unpinned := release.get("unpinned"):
        say(f"ended the pin of {_some(unpinned)}")
    _say_pins(release)
    _say_notes(release)


def rollback(
    version: Annotated[str | None, typer.Argument(help="[default: the one before]")] = None,
    app: App = None,
    only: Only = None,
) -> None:
    """Go back to an earlier version, as a deploy would. The data stays as it is.

    With --only, a pinned instance goes back to its app's version. Any other is pinned to the
    earlier one.
    """
    client = Client()
    route = f"/apps/{_app_of(client, only, app) if only else client.app(app)}/rollback"
    with bars(is_logged=True) as bar:
        result = client.follow("POST", route, bar.hear, query={"version": version, "only": only})
    if only:
        _say_changed_alone(result)
    else:
        _say_rolled_out("rolled {app} back to version {version}", result)


def releases(app: AppFilter = None, json: Json = False) -> None:
    """List the releases that the box has, newest first, and how many instances run each."""
    client = Client()
    rows = [row for name in client.apps(app) for row in client.items(f"/apps/{name}/releases")]
    if_empty = "no releases yet; add one with `carlos deploy PATH --app NAME`"
    headings = ["APP", "VERSION", "KIND", "SIZE", "SHIPPED", "CURRENT", "INSTANCES"]
    say_rows(rows, json, headings, _cells, if_empty)
    for row in () if json else rows:
        if row.get("stopped"):
            say(f"warning: {row['stopped']}")
            say(f"deploy a fix, or go on with: carlos promote {_version_and_app(row)}")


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

        with tempfile.TemporaryDirectory(prefix="carlos-") as work:
            pack(path, archive := Path(work, "release.tar.gz"), bar)
            yield archive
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


def _app_of(client: Client, hosts: list[str], given: str | None) -> str:
    """The app of the instances that --only names."""
    for host in hosts:
        row = client.send("GET", f"/hosts/{names.host_name(host)}")
        if "pinned" not in row:  # it would ignore --only, and change every instance
            raise CarlosError("the box is too old for --only", "upgrade it")
        if (given := given or str(row["app"])) != row["app"]:
            raise BadInput(f"{row['host']} belongs to {row['app']}, not to {given!r}")
    return client.app(given)


def _version_and_app(release: dict[str, Any]) -> str:
    return f"{release['version']} --app {release['app']}"


def _some(hosts: list[str]) -> str:
    more = len(hosts) - _HOSTS_SHOWN
    return ", ".join(hosts[:_HOSTS_SHOWN]) + f" and {more:,} more" * (more > 0)


def _say_pins(result: dict[str, Any]) -> None:
    pinned = result.get("pinned", {})
    for version in dict.fromkeys(pinned.values()):
        hosts = [host for host in pinned if pinned[host] == version]
        say(f"still pinned to version {version}: {_some(hosts)}")


def _say_changed_alone(result: dict[str, Any]) -> None:
    for row in result["answered"]:
        how = "is pinned to" if row["pinned"] else "follows its app again, on"
        say(f"{row['host']} {how} version {row['version']}, and answers at {row['url']}")
    if (result["status"] or 0) >= 400:
        say(f"warning: its first answer had status {result['status']}")
    _say_notes(result)


def _say_rolled_out(headline: str, result: dict[str, Any]) -> None:
    say(headline.format_map(result["release"]))
    answered = result["answered"]
    # Such as a Django that does not allow its host.
    refusal = f" (with status {result['status']})" if (result["status"] or 0) >= 400 else ""
    for instance in answered[:_HOSTS_SHOWN]:
        say(f"it answers at {instance['url']}{refusal}")
    if len(answered) > _HOSTS_SHOWN:
        say(f"and at {len(answered) - _HOSTS_SHOWN} more hosts")
    _say_pins(result)
    _say_notes(result)


def _say_notes(result: dict[str, Any]) -> None:
    for change in result.get("changes", ()):
        say(f"carlos.toml: {change}")
    for warning in result["warnings"]:
        say(f"warning: {warning}")


def _cells(row: dict[str, Any]) -> list[object]:
    facts = row["kind"], format_size(row["size"]), relative(row["created_at"])
    current = "yes" if row["current"] else "! stopped" if row.get("stopped") else None
    counts = {"pinned": len(row.get("pinned", ())), "yet to start on it": row.get("pending")}
    parts = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    running = f"{count:,}" + f" ({parts})" * bool(parts) if (count := row.get("instances")) else ""
    return [row["app"], row["version"], *facts, current, running]
