"""carlos env and carlos secrets"""

from pathlib import Path
from typing import Annotated, Any

import typer

from carlos.cli import assignments
from carlos.cli.client import Client
from carlos.cli.options import App, Json, OnlyHost
from carlos.cli.output import complain, one_or_many, say, say_rows
from carlos.cli.projects import projects_here
from carlos.model.errors import BadInput, CarlosError, NotFound

_DONE = {
    "set": "set {names} for {scope}",
    "unset": "unset {names} for {scope}",
    "secrets": "set {names} for {scope} as secrets, which are encrypted and never shown",
}


def _commands(kind: str, summary: str, set_help: str) -> typer.Typer:
    cli, secret = typer.Typer(name=kind, help=summary), kind == "secrets"

    @cli.command("set", help=set_help)
    def set_values(
        pairs: Annotated[list[str], typer.Argument(metavar="NAME=VALUE...")],
        app: App = None,
        host: OnlyHost = None,
    ) -> None:
        _change(kind, app, host, set=assignments.from_arguments(pairs, secret=secret))

    @cli.command()
    def unset(
        names: Annotated[list[str], typer.Argument(metavar="NAME...")],
        app: App = None,
        host: OnlyHost = None,
    ) -> None:
        """Remove them. Awake instances take the change as they do a release."""
        _change(kind, app, host, unset=names)

    @cli.command("import")
    def import_file(
        file: Annotated[Path, typer.Argument(help="A .env file, or - for standard input.")],
        app: App = None,
        host: OnlyHost = None,
    ) -> None:
        """Set all that a .env file sets. What plainly holds a secret is stored as one."""
        values, hidden = assignments.from_file(file)
        if odd := [name for name, value in values.items() if "\xa0" in value]:
            complain(f"warning: there is a no-break space in {', '.join(odd)}, and it is kept")
        if secret:
            _change(kind, app, host, set=values)
            return
        hidden |= _secrets_of(app, host)
        plain = {name: value for name, value in values.items() if name not in hidden}
        secrets = {name: value for name, value in values.items() if name in hidden}
        _change(kind, app, host, set=plain, secrets=secrets)

    @cli.command("ls", hidden=True)
    @cli.command("list")
    def list_values(app: App = None, host: OnlyHost = None, json: Json = False) -> None:
        """List the app's, and with --host that instance's too. A secret's value is never shown."""
        client = Client()
        route = f"/apps/{client.app_for(host, app)}/{kind}"
        rows = client.send("GET", route, query={"host": host})["items"]
        if_empty = f"none is set; add one with `carlos {kind} set`"
        say_rows(rows, json, ["NAME", "SET FOR", "VALUE"], _cells, if_empty)

    return cli


def _change(kind: str, app: str | None, host: str | None, **change: Any) -> None:
    client = Client()
    app = _app_to_change(client, app, host)
    result = client.send("PATCH", f"/apps/{app}/{kind}", query={"host": host}, json=change)
    if result["app_created"]:
        say(f"created app {app}, which has no release yet")
    for part, changed in change.items():
        if changed:
            say(_DONE[part].format(names=", ".join(changed), scope=host or app))
    if hosts := result["restarted"]:
        say(f"in effect on {one_or_many(hosts, 'awake instances')}")
    if result["needs_build"]:
        say("the release was built with other values; run `carlos deploy` to build it again")
    if again := result.get("from_file"):
        say(f"warning: carlos.toml names {', '.join(again)}, so the next deploy undoes this")


def _app_to_change(client: Client, app: str | None, host: str | None) -> str:
    """The app whose variables are meant. A project's own is created, as its build may need them."""
    if app is not None or host is not None or not (projects := projects_here()):
        return client.app_for(host, app)
    existing, outermost = client.apps(None), projects[-1]
    if own := client.app_here(existing) or client.tokens_app():
        return own
    if len(existing) != 1:
        return outermost.app
    if outermost.is_certain:  # either may be meant, and an overwritten secret is lost
        raise BadInput(
            "name the app with --app",
            f"the only app is {existing[0]}, but this folder is {outermost.folder.name!r}",
        )
    return existing[0]


def _secrets_of(app: str | None, host: str | None) -> set[str]:
    client = Client()
    route = f"/apps/{_app_to_change(client, app, host)}/secrets"
    try:
        return {row["name"] for row in client.send("GET", route, query={"host": host})["items"]}
    except CarlosError as error:
        if error.code != NotFound.code:
            raise
        return set()  # the import creates the app


def _cells(row: dict[str, Any]) -> list[object]:
    value = "(secret)" if row["value"] is None else row["value"] or '""'
    return [row["name"], row["host"] or "the app", value]


env = _commands("env", "Variables for an app, or for one instance.", "Set variables.")
secrets = _commands(
    "secrets",
    "Variables that are stored encrypted and never shown.",
    "Set secrets. A NAME alone takes its value from standard input, and so stays out of `ps`.",
)
