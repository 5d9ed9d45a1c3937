"""carlos schedule"""

import time
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from carlos.base.texts import read_text
from carlos.cli.assignments import holds_secret, or_stdin
from carlos.cli.client import Client
from carlos.cli.costs import say_forecast
from carlos.cli.options import App, AppFilter, Json, OnlyHost
from carlos.cli.output import complain, one_or_many, relative, say, say_json, say_rows, say_table
from carlos.model import names
from carlos.model.crontab import BadLines, parse_crontab
from carlos.model.schedules import Cron
from carlos.model.times import format_duration, format_time, parse_time

cli = typer.Typer(name="schedule", help="Work that the box delivers to an app as ticks.")

Name = Annotated[str, typer.Option("--name", help="The schedule's name.")]
Zone = Annotated[str | None, typer.Option(metavar="ZONE", help="For --cron. [default: UTC]")]


@cli.command("set")
def set_schedule(
    name: Name,
    path: Annotated[str | None, typer.Option("--path", help="Where each tick is POSTed.")] = None,
    command: Annotated[
        str | None, typer.Option("--command", metavar="LINE", help="To run in place of --path.")
    ] = None,
    every: Annotated[str | None, typer.Option(help="An interval like 90s, 5m or 7d.")] = None,
    cron: Annotated[str | None, typer.Option(help="Five fields, or an alias like @daily.")] = None,
    tz: Zone = None,
    app: App = None,
) -> None:
    """Create or change a schedule, on every instance of the app."""
    names.timer_name(name)
    client = Client()
    settings = {"path": path, "every": every, "cron": cron, "tz": tz}
    settings |= {} if command is None else {"command": command}  # an older box knows no such key
    app = client.app(app)
    schedule = client.send("PUT", f"/apps/{app}/schedules/{name}", json=settings)
    action = f"run {schedule['command']}" if command else f"POST {schedule['path']}"
    say(f"recorded {name}: {action}, {schedule['when']}{_with(schedule.get('variables', []))}")
    if timers := schedule["timers"]:
        first = min(timers, key=lambda timer: timer["next_at"])
        say(f"next at {first['next_at']} ({relative(first['next_at'])}) on {first['host']}")
    elif schedule.get("paused"):
        say(f"it stays paused until `carlos schedule resume --name {name}`")
    elif schedule.get("static"):
        say("warning: the app is a static site, which has no process and gets no ticks")
    else:
        say("the app has no instance yet, so nothing is due")
    _warn_of_holding(timers)
    _say_cost(client, app)


@cli.command("import")
def import_crontab(
    file: Annotated[Path, typer.Argument(help="A crontab, or - for standard input.")],
    tz: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Where it has no CRON_TZ. [default: UTC]")
    ] = None,
    app: App = None,
) -> None:
    """Make each line of a crontab a schedule that runs its command."""
    file = or_stdin(file)
    try:
        crontab = parse_crontab(read_text(file), file.name, tz)
    except BadLines as bad:
        for error in bad.errors[:-1]:
            complain(str(error))
        raise bad.errors[-1] from None
    client = Client()
    app = client.app(app)
    body = {"schedules": crontab.schedules}
    for row in client.send("PATCH", f"/apps/{app}/schedules", json=body)["items"]:
        earlier = f" (it was {row['replaces']})" if row["replaces"] else ""
        given = _with(crontab.schedules[row["name"]]["env"])
        say(f"recorded {row['name']}: {row['action']}, {row['when']}{given}{earlier}")
    for warning in crontab.warnings:
        say(f"warning: {warning}")
    pairs = (pair for one in crontab.schedules.values() for pair in one["env"].items())
    for name in sorted({name for name, value in pairs if holds_secret(name, value)}):
        say(
            f"warning: {name} looks like a secret, and is stored unencrypted; use `carlos secrets "
            f"set {name}`, take it out of the file and import that again"
        )
    _warn_of_holding(list(client.items(f"/apps/{app}/timers")))
    _say_cost(client, app)


@cli.command("list", hidden=True)
@cli.command("ls")
def list_timers(app: AppFilter = None, json: Json = False) -> None:
    """List each instance's timers, one-shots too."""
    client = Client()
    rows = [row for name in client.apps(app) for row in client.items(f"/apps/{name}/timers")]
    rows.sort(key=lambda row: (row["app"], row["host"], row["name"]))
    if json:
        say_json(rows)
    elif rows:
        say_table(
            ["NAME", "HOST", "WHEN", "PATH OR COMMAND", "NEXT", "LAST", "STATUS"], map(_cells, rows)
        )
        _warn_of_holding(rows)
        for name in dict.fromkeys(row["app"] for row in rows):
            _say_cost(client, name)
    else:
        say("no timers; they come from `carlos schedule set` on an app that has an instance")


@cli.command("rm")
def remove(name: Name, app: App = None) -> None:
    """Remove a schedule. A tick that is under way finishes."""
    names.timer_name(name)
    client = Client()
    client.send("DELETE", f"/apps/{client.app(app)}/schedules/{name}")
    say(f"recorded the removal of {name}")


@cli.command()
def pause(name: Name, app: App = None) -> None:
    """Stop a schedule's ticks on every instance, and keep it. A tick that is under way finishes."""
    names.timer_name(name)
    client = Client()
    client.send("POST", f"/apps/{client.app(app)}/schedules/{name}/pause")
    say(f"paused {name}")


@cli.command()
def resume(name: Name, app: App = None) -> None:
    """Let a paused schedule tick again, from its next time on."""
    names.timer_name(name)
    client = Client()
    client.send("POST", f"/apps/{client.app(app)}/schedules/{name}/resume")
    say(f"resumed {name}")


@cli.command()
def run(
    name: Name,
    host: OnlyHost = None,
    app: App = None,
) -> None:
    """Make a schedule due now. Its rhythm does not move."""
    names.timer_name(name)
    client = Client()
    app = client.app_for(host, app)
    hosts = client.send("POST", f"/apps/{app}/schedules/{name}/run", query={"host": host})["items"]
    where = one_or_many(hosts)
    say(f"requested a run of {name} on {where}; `carlos schedule history` shows the result")


@cli.command()
def history(
    name: Annotated[str | None, typer.Option("--name", help="Only this timer.")] = None,
    host: OnlyHost = None,
    app: AppFilter = None,
    count: Annotated[int, typer.Option("-n", min=1, max=10_000, help="How many.")] = 50,
    json: Json = False,
) -> None:
    """List the latest deliveries, oldest first."""
    client = Client()
    apps = client.apps(app) if host is None else [client.app_for(host, app)]
    query = {"name": name, "host": host, "limit": count}
    pages = (client.send("GET", f"/apps/{each}/ticks", query=query) for each in apps)
    rows = sorted((row for page in pages for row in page["items"]), key=lambda r: r["at"])[-count:]
    if_empty = f"no tick{'' if name is None else f' of {name!r}'} has been delivered yet"
    if_empty += "" if name is None else "; see `carlos schedule ls` for the names"
    say_rows(
        rows, json, ["AT", "NAME", "HOST", "FOR", "TRY", "TOOK", "STATUS"], _history_cells, if_empty
    )


@cli.command("next")
def next_times(
    cron: Annotated[str, typer.Option("--cron", help="Five fields, or an alias like @daily.")],
    tz: Zone = None,
    after: Annotated[str | None, typer.Option(metavar="RFC3339", help="[default: now]")] = None,
    count: Annotated[int, typer.Option("-n", min=1, max=10_000, help="How many.")] = 5,
    json: Json = False,
) -> None:
    """Show when a cron line fires. Needs no box."""
    start = time.time() if after is None else parse_time(after)
    times = [format_time(at) for at in islice(Cron.parse(cron, tz, start).after(start), count)]
    if json:
        say_json(times)
    else:
        print(*times, sep="\n")


def _with(variables: Collection[str]) -> str:
    return f", with {', '.join(variables)}" if variables else ""


def _cells(row: dict[str, Any]) -> list[object]:
    status = row["last_status"]
    if status not in (None, "ok"):
        status = f"! {status} ({row['last_detail']})"
    if row.get("paused"):
        status = "paused"
    if row["skipped"]:
        status = f"{status}, {row['skipped']} skipped"
    times = relative(row["next_at"]), relative(row["last_at"])
    return [
        row["name"],
        row["host"],
        row["when"],
        row.get("command") or row["path"],
        *times,
        status,
    ]


def _history_cells(row: dict[str, Any]) -> list[object]:
    status = f"{'' if row['status'] == 'ok' else '! '}{row['status']} ({row['detail']})"
    status += f": {row['output'].splitlines()[-1][:80]}" if row.get("output") else ""
    took = f"{row['seconds']:.3f}s"
    return [row["at"], row["name"], row["host"], row["occurrence"], row["attempt"], took, status]


def _warn_of_holding(timers: list[dict[str, Any]]) -> None:
    holding = {(t["app"], t["name"]): t["window_seconds"] for t in timers if t["holds_awake"]}
    for (app, name), window in holding.items():
        say(
            f"warning: {name} ({app}) fires at least as often as the idle window "
            f"({format_duration(window)}), so the instance stays awake between ticks "
            "and accrues instance-hours"
        )


def _say_cost(client: Client, app: str) -> None:
    say_forecast(f"{app}, with no visitors", client.send("GET", f"/apps/{app}/forecast"))
