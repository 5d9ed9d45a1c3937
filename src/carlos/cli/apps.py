"""carlos apps"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import typer

from carlos.cli.client import Client
from carlos.cli.instances import say_deleted
from carlos.cli.options import App, Json, Purge, Yes, confirm
from carlos.cli.output import say, say_json, say_table
from carlos.model import names
from carlos.model.errors import BadInput
from carlos.model.sizes import format_size

cli = typer.Typer(name="apps", help="List, configure and delete apps.")

_CAUSES_SHOWN = 5

Name = Annotated[str | None, typer.Argument(metavar="APP", help="The same as --app.")]


def _globs(meaning: str) -> Any:
    return typer.Option(
        metavar="GLOB", help=f"{meaning} Repeatable; replaces the list; '' clears it."
    )


@cli.command("ls", hidden=True)
@cli.command("list")
def list_apps(json: Json = False) -> None:
    """List the apps."""
    apps = Client().items("/apps")
    if json:
        say_json(apps)
    elif apps:
        say_table(
            ["APP", "VERSION", "INSTANCES", "MEMORY", "CONFIRM WRITES", "SCHEDULES"],
            map(_cells, apps),
        )
        for app in apps:
            shown = [
                name for name in ("sleep", "disk", "cpu") if app.get(name) not in (None, "stop")
            ]
            if shown:
                say(f"{app['name']}: {_settings_in_words(app, shown)}")
            if app["template"]:
                _say_template(app["name"], app["template"])
    else:
        say("no apps yet; add one with `carlos deploy PATH --app NAME`")


@cli.command("set")
def set_app(
    name: Name = None,
    app: App = None,
    sidecar: Annotated[
        bool | None, typer.Option(help="Run `EXE sidecar run` while an instance is awake.")
    ] = None,
    health: Annotated[
        str | None, typer.Option(metavar="PATH", help="The path whose answer means ready.")
    ] = None,
    sleep: Annotated[
        Literal["stop", "suspend"] | None,
        typer.Option(help="suspend freezes an idle app, which then wakes in milliseconds."),
    ] = None,
    swap: Annotated[
        Literal["overlap", "hold"] | None,
        typer.Option(help="Whether a new process starts beside the old one, or after it."),
    ] = None,
    passive: Annotated[
        list[str] | None, _globs("Paths whose GETs neither wake it nor count.")
    ] = None,
    block: Annotated[list[str] | None, _globs("Paths that get 404 at the edge.")] = None,
    warm: Annotated[
        bool | None,
        typer.Option(help="Fork Python instances from a template with their libraries."),
    ] = None,
    confirm_writes: Annotated[
        bool | None, typer.Option(help="Hold each response until the store has the app's writes.")
    ] = None,
    replicate: Annotated[
        bool | None, typer.Option(help="Log each write to the store, or take snapshots only.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Past this an instance is stopped; or none.")
    ] = None,
    disk: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Likewise, for an instance's files.")
    ] = None,
    cpu: Annotated[
        str | None,
        typer.Option(metavar="CORES", help="The most for an instance, like 0.5; or none."),
    ] = None,
    webhook: Annotated[
        str | None, typer.Option(metavar="URL", help="Is told of failures; '' removes it.")
    ] = None,
) -> None:
    """Change an app's settings."""
    given = {"sidecar": sidecar, "health": health, "swap": swap, "passive": passive, "block": block}
    given |= {"sleep": sleep}
    given |= {"webhook": webhook, "memory": memory, "warm": warm, "replicate": replicate}
    given |= {"confirm_writes": confirm_writes, "disk": disk, "cpu": cpu}
    settings = {setting: value for setting, value in given.items() if value not in (None, [])}
    if not settings:
        raise BadInput("nothing to set", "see `carlos apps set --help`")
    client = Client()
    row = client.send("PATCH", f"/apps/{client.app(_either(name, app))}", json=settings)
    say(f"recorded for {row['name']}: {_settings_in_words(row, settings)}")
    if again := [name for name in settings if name in row.get("from_file", ())]:
        say(f"warning: carlos.toml names {', '.join(again)}, so the next deploy undoes this")
    if any(row[one] and not row[f"{one}_enforced"] for one in {"memory", "cpu"} & {*settings}):
        say("warning: this box has no cgroup, so the limit is not enforced; see `carlos doctor`")


@cli.command()
def delete(name: Name = None, app: App = None, purge: Purge = False, yes: Yes = False) -> None:
    """Delete an app with its instances, schedules, releases and variables. The data is kept."""
    if (app := _either(name, app)) is None:
        raise BadInput("name the app to delete", "see `carlos apps list`")
    client, app = Client(), names.app_name(app)
    lost = "with its releases, schedules, variables and secrets"
    also = "and destroy all its data and snapshots" if purge else lost
    confirm(f"Delete the app {app} {also}", yes=yes)
    for instance in client.send("DELETE", f"/apps/{app}", query={"purge": purge})["items"]:
        say_deleted(instance, purge)
    say(f"deleted app {app}")


def _cells(app: dict[str, Any]) -> list[object]:
    limit = app["memory"] and format_size(app["memory"])
    choice = app["replicate"] and app.get("confirm_writes")  # only a log can confirm
    confirms, schedules = (
        "auto" if choice is None else _in_words(choice),
        " ".join(app["schedules"]),
    )
    return [app["name"], app["version"], app["instances"], limit, confirms, schedules]


def _say_template(app: str, template: dict[str, Any]) -> None:
    if template["state"] == "ready":
        size, starts = format_size(template["memory_bytes"]), template["warm_starts"]
        say(
            f"{app}: its template has {template['modules']} modules in {size}; {starts} warm start"
            + "s" * (starts != 1)
        )
        for line in template["left_out"][:_CAUSES_SHOWN]:
            say(f"  left out: {line}")
    elif not template["reason"]:
        when = "is starting" if template["state"] == "starting" else "is made at its next wake"
        say(f"{app}: its template {when}")
    if template["reason"]:
        say(f"{app}: plain start, as {template['reason']}")


def _either(name: str | None, app: str | None) -> str | None:
    if name is not None and app not in (None, name):
        raise BadInput(f"two apps were named, {name!r} and {app!r}", "name one")
    return app if name is None else name


def _settings_in_words(app: dict[str, Any], settings: Iterable[str]) -> str:
    return ", ".join(f"{name} {_in_words(app[name])}" for name in settings)


def _in_words(value: bool | float | str | list[str] | None) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int | float):
        return format_size(value) if isinstance(value, int) else f"{value:g}"
    return value if isinstance(value, str) else " ".join(value or ()) or "none"
