"""carlos instances"""

from typing import Annotated, Any

import typer

from carlos.cli.client import Client
from carlos.cli.options import App, AppFilter, Host, Json, Purge
from carlos.cli.output import say, say_json, say_table
from carlos.core import names
from carlos.core.errors import BadInput

cli = typer.Typer(name="instances", help="List, create and delete instances.")


@cli.command("ls", hidden=True)
@cli.command("list")
def list_instances(app: AppFilter = None, json: Json = False) -> None:
    """List instances and their states."""
    client = Client()
    rows = [row for name in client.apps(app) for row in client.items(f"/apps/{name}/instances")]
    rows.sort(key=lambda row: (row["app"], row["host"]))
    if json:
        say_json(rows)
    elif rows:
        say_table(["HOST", "APP", "STATE", "VERSION", "REASON"], map(_cells, rows))
    else:
        say("no instances; add one with `carlos instances create --host HOST`")


@cli.command()
def create(
    host: Host,
    app: App = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="A variable for this instance.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Start it, and wait for an answer.")] = False,
    hibernate: Annotated[bool | None, typer.Option(help="Whether it sleeps when idle.")] = None,
) -> None:
    """Create an instance with its own database. Safe to repeat."""
    host = names.host_name(host)
    settings = {"env": _parse_variables(env or []), "hibernate": hibernate, "wait": wait}
    client = Client()
    row = client.send("PUT", f"/apps/{client.app(app)}/instances/{host}", json=settings)
    say(f"{row['url']} is an instance of {row['app']} ({row['state']})")


@cli.command()
def delete(host: Host, app: App = None, purge: Purge = False) -> None:
    """Stop an instance and free its host. The data is kept."""
    host = names.host_name(host)
    client = Client()
    path = f"/apps/{client.app_at(host, app)}/instances/{host}"
    say_deleted(client.send("DELETE", path, query={"purge": purge}), purge)


def say_deleted(instance: dict[str, Any], purged: bool) -> None:
    if instance["kept_at"]:
        say(f"deleted {instance['host']}; its data is kept in {instance['kept_at']}")
    else:
        say(f"deleted {instance['host']}{' and its data' if purged else ', which had no data'}")


def _cells(row: dict[str, Any]) -> list[object]:
    state = "! failed" if row["state"] == "failed" else row["state"]
    return [row["host"], row["app"], state, row["version"], row["reason"]]


def _parse_variables(pairs: list[str]) -> dict[str, str]:
    variables = {}
    for pair in pairs:
        name, equals, variables[name] = pair.partition("=")
        if not equals:
            raise BadInput(f"bad variable {pair!r}", "expected NAME=VALUE")
    return names.environment(variables)
