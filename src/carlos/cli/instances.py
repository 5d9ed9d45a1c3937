"""carlos instances and why"""

from typing import Annotated, Any

import typer

from carlos.cli import assignments
from carlos.cli.client import Client, Refused
from carlos.cli.db import say_passed_over
from carlos.cli.options import App, AppFilter, At, Host, Json, KeptId, Purge, Yes, confirm
from carlos.cli.output import quoted, relative, say, say_json, say_rows, say_table
from carlos.model import names
from carlos.model.errors import BadInput, NotFound
from carlos.model.sizes import format_size
from carlos.model.times import roughly

cli = typer.Typer(name="instances", help="List, create and delete instances.")


@cli.command("ls", hidden=True)
@cli.command("list")
def list_instances(
    app: AppFilter = None,
    deleted: Annotated[
        bool, typer.Option("--deleted", help="List deleted instances whose data is kept.")
    ] = False,
    json: Json = False,
) -> None:
    """List instances and their states."""
    if deleted:
        _list_deleted(app, json=json)
        return
    rows = Client().instances(app)
    if json:
        say_json(rows)
    elif rows:
        in_fleet = ["BOX"] if rows[0].get("box") else []
        headings = ["HOST", "APP", *in_fleet, "STATE", "VERSION", "SAVED", "DURABILITY", "REASON"]
        say_table(headings, map(_cells, rows))
        _say_data_news(rows)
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
    source: Annotated[
        str | None, typer.Option("--from", metavar="HOST", help="Copy its data and variables.")
    ] = None,
    at: At = None,
    with_secrets: Annotated[
        bool, typer.Option("--with-secrets", help="Give the copy its source's and app's secrets.")
    ] = False,
    with_schedules: Annotated[
        bool, typer.Option("--with-schedules", help="Give the copy ticks and timers.")
    ] = False,
    expires: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Then destroy the copy. A repeat starts it anew."),
    ] = None,
) -> None:
    """Create an instance with its own database, empty or a copy. Safe to repeat."""
    host = names.host_name(host)
    settings: dict[str, object] = {"hibernate": hibernate, "wait": wait}
    settings["env"] = assignments.from_arguments(env or [])
    copy = {
        "from": source,
        "at": at,
        "with_secrets": with_secrets,
        "with_schedules": with_schedules,
        "expires": expires,
    }
    # Only what is set is sent, because an older box refuses names that it does not know.
    settings |= {name: value for name, value in copy.items() if value not in (None, False)}
    client = Client()
    route = f"/apps/{client.app_for(source, app)}/instances/{host}"
    row = client.send("PUT", route, json=settings)
    verb = "is" if row.get("created", True) else "was already"
    say(f"{row['url']} {verb} an instance of {row['app']} ({_state(row)})")
    if row.get("static") and not row["hibernate"]:
        say("warning: a static site has no process for --no-hibernate to keep awake")
    if row.get("pinned"):
        say(f"it is pinned to version {row['version']}")
    if origin := row.get("copy_of"):
        say(f"it is {_as_copy(row)}")
        say_passed_over(origin["passed_over"])
        for name in origin.get("damaged", []):
            say(f"warning: {name} was damaged at that moment")


def _state(row: dict[str, Any]) -> str:
    return "static" if row.get("static") and row["state"] == "asleep" else str(row["state"])


def _as_copy(row: dict[str, Any]) -> str:
    origin = row["copy_of"]
    lacks = [what for what in ("secrets", "schedules") if not origin[f"with_{what}"]]
    without = f", made without {' or '.join(lacks)}" if lacks else ""
    expires = f"; it expires {relative(at)}" if (at := row.get("expires_at")) else ""
    return f"a copy of {origin['host']} as of {origin['moment']}{without}{expires}"


@cli.command()
def delete(host: Host, app: App = None, purge: Purge = False, yes: Yes = False) -> None:
    """Stop an instance and free its host. The data is kept."""
    host = names.host_name(host)
    if purge:
        confirm(f"Delete {host} and destroy all its data and snapshots", yes=yes)
    client = Client()
    try:
        path = f"/apps/{client.app_at(host, app)}/instances/{host}"
        say_deleted(client.send("DELETE", path, query={"purge": purge}), purge)
    except Refused as error:
        if not (purge and error.code == NotFound.code):
            raise
        client.send("DELETE", f"/kept/{host}", query={"app": app})
        say(f"destroyed the data that was kept of {host}")


@cli.command()
def undelete(
    host: Host,
    app: Annotated[
        str | None, typer.Option("--app", "-a", help="[default: the app that it belonged to]")
    ] = None,
    kept_id: KeptId = None,
) -> None:
    """Bring a deleted instance back, with its data, snapshots and variables."""
    route = f"/kept/{names.host_name(host)}/undelete"
    row = Client().send("POST", route, query={"app": app, "id": kept_id})
    say(f"{row['url']} is an instance of {row['app']} again ({row['state']})")


def _list_deleted(app: str | None, *, json: bool) -> None:
    rows = [row for row in Client().items("/kept") if app in (None, row["app"])]
    if_empty = "no data is kept of deleted instances"
    say_rows(rows, json, ["HOST", "APP", "ID", "DELETED", "SIZE"], _deleted_cells, if_empty)


def _deleted_cells(row: dict[str, Any]) -> list[object]:
    deleted, size = relative(row["deleted_at"]), format_size(row["size"])
    return [row["host"], row["app"], row["id"], deleted, size]


def say_deleted(instance: dict[str, Any], purged: bool) -> None:
    if instance["kept_at"]:
        say(f"deleted {instance['host']}; its data is kept in {instance['kept_at']}")
    elif instance["kept_in_store"]:
        say(f"deleted {instance['host']}; its snapshots are kept in the store")
    else:
        say(f"deleted {instance['host']}{' and its data' if purged else ', which had no data'}")


def _cells(row: dict[str, Any]) -> list[object]:
    state = "! failed" if row["state"] == "failed" else _state(row)
    saved, failed = relative(row["saved_at"]), row.get("failed_start")
    if (lag := row["upload_lag_seconds"]) is not None:
        saved = f"{'! ' if row['store_error'] else ''}upload pending for {roughly(lag)}"
    return [
        row["host"],
        row["app"],
        *filter(None, [row.get("box")]),
        state,
        f"{row['version']} (pinned)" if row.get("pinned") else row["version"],
        saved,
        f"behind since {relative(since)}"
        if (since := row.get("behind_since"))
        else row.get("durability"),
        row["reason"] or (failed and f"its last start failed: {failed['reason']}"),
    ]


def _say_data_news(rows: list[dict[str, Any]]) -> None:
    for outage in {row["store_error"] for row in rows} - {None}:
        say(f"warning: {outage}")
    for row in rows:
        if row.get("copy_of"):
            say(f"{row['host']} is {_as_copy(row)}")
        for problem in row["data_problems"]:
            say(f"warning: {row['host']}: {problem}")
        for notice in row["notices"]:
            say(f"notice: {row['host']}, {notice['at']}: {notice['text']}")


def why(
    host: Annotated[str | None, typer.Argument(help="[default: the only instance]")] = None,
    json: Json = False,
) -> None:
    """Say why an instance is awake and when it will sleep, or what will wake it."""
    host = _only_host() if host is None else names.host_name(host)
    answer = Client().send("GET", f"/hosts/{host}/why")
    if json:
        say_json(answer)
        return
    verb = "has" if answer["state"] == "failed" else "is"
    say(f"{host} {verb} {answer['state']}: {answer['words']}.")
    if wake := answer["last_wake"]:
        say(f"Last wake: {relative(wake['at'])}, for {wake['cause']} ({wake['detail']})")
    if visit := answer["last_visit"]:
        client = visit["user_agent"] or "a client with no user agent"
        say(f"Last visit that counted: {relative(visit['at'])}, {visit['path']} from {client}")
    if advice := answer.get("advice"):
        say(f"Advice: {advice['words']}. To stop it:")
        for command in advice["commands"]:
            say(f"  {command}")
    if answer["trouble"]:
        say(f"Trouble: {answer['trouble']}")
    for line in quoted(answer["last_output"]):
        print(line)


def _only_host() -> str:
    client = Client()
    try:
        return client.host(None, None)
    except BadInput as error:  # its own words name --host, which `why` does not take
        raise BadInput("name the instance, as in `carlos why HOST`", error.hint) from None
