"""carlos console"""

import os
import webbrowser
from typing import Annotated

import typer

from carlos.cli.client import Client
from carlos.cli.options import Account
from carlos.cli.output import say

_SIGNS_OF_A_BROWSER = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")


def console(
    account: Account = None,
    open: Annotated[bool, typer.Option(help="Open the link, or only print it.")] = True,
) -> None:
    """Open the console, signed in. The link works once, within five minutes."""
    client = Client(account)
    url = client.url + client.send("POST", "/console-link")["path"]
    say(url)
    # Without one, a text browser would take the terminal and use up the link.
    if open and any(os.environ.get(name) for name in _SIGNS_OF_A_BROWSER):
        webbrowser.open(url)
