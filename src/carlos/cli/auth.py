"""carlos auth and console"""

import getpass
import os
import re
import sys
import webbrowser
from typing import Annotated, Any

import typer

from carlos.cli import login as logins
from carlos.cli.accounts import reach_of
from carlos.cli.client import Client
from carlos.cli.options import Account, Json
from carlos.cli.output import complain, say, say_json
from carlos.model.errors import BadInput

cli = typer.Typer(name="auth", help="Save a token for a remote box.")

_IS_SAFE = re.compile(r"https://.*|http://(localhost|127\.[\d.]+|\[::1\])(:\d+)?")
_SIGNS_OF_A_BROWSER = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")


@cli.command()
def login(
    url: Annotated[
        str, typer.Argument(envvar="CARLOS_CONSOLE", help="Like https://console.apps.example.com.")
    ],
    token: Annotated[
        str | None, typer.Option(envvar="CARLOS_TOKEN", help="[default: ask, or standard input]")
    ] = None,
) -> None:
    """Check a token and save it. Commands then go to that box."""
    url = (url if "://" in url else f"https://{url}").strip().rstrip("/")
    if not _IS_SAFE.fullmatch(url):
        complain(f"warning: {url} is not HTTPS, so the token can be read on its way")
    if token is None:
        token = getpass.getpass("Token: ") if sys.stdin.isatty() else sys.stdin.readline()
    if not (token := token.strip().removeprefix("\ufeff")):
        raise BadInput("no token was given", "get one from the box's operator")
    who = Client(login=logins.Login(url, token)).send("GET", "/v1/whoami")
    logins.save(logins.Login(url, token))
    say(f"signed in to {url} {_as(who)}")
    if os.environ.get("CARLOS_DATA") and logins.local_layout().format.exists():
        say("commands go to the box in CARLOS_DATA for as long as that is set")


@cli.command()
def logout() -> None:
    """Forget the saved token. It stays valid until it is revoked."""
    logins.saved_path().unlink(missing_ok=True)
    say("no login is saved now")


@cli.command()
def status(json: Json = False) -> None:
    """Say which box the commands go to, and as whom."""
    client = Client()
    who = client.send("GET", "/v1/whoami")
    if json:
        say_json({"url": client.url, **who})
    else:
        say(f"{client.url} {_as(who)}")


def _as(who: dict[str, Any]) -> str:
    return f"with a token for {reach_of(who)}"


def console(
    account: Account = None,
    open: Annotated[bool, typer.Option(help="Open the link, or only print it.")] = True,
) -> None:
    """Open the console, signed in. The link works once, within five minutes."""
    client = Client(account)
    url = client.url + client.send("POST", "/console-link")["path"]
    say(url)
    # Without one, a text browser would take the terminal and use up the link.
    if open and (sys.platform != "linux" or any(map(os.environ.get, _SIGNS_OF_A_BROWSER))):
        webbrowser.open(url)
