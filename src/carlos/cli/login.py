"""Which box the commands speak to, and with what token."""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from carlos.base import files
from carlos.base.layout import Layout, default_data_directory
from carlos.base.texts import read_text
from carlos.model.errors import BadInput, CarlosError


class NoBox(CarlosError):
    pass


class Login(NamedTuple):
    url: str
    token: str


def saved_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "carlos/login.json").expanduser()


def save(login: Login) -> None:
    files.write(saved_path(), json.dumps(login._asdict()).encode())


def local_layout() -> Layout:
    return Layout(Path(os.environ.get("CARLOS_DATA") or default_data_directory()))


def find() -> Login:
    """Find the box and its token.

    A box in CARLOS_DATA comes before a saved login, even while that box is down.
    """
    token, layout = os.environ.get("CARLOS_TOKEN", "").strip(), local_layout()
    if url := os.environ.get("CARLOS_CONSOLE"):
        if not token:
            raise BadInput("CARLOS_CONSOLE is set and CARLOS_TOKEN is not", "set both")
        return Login(url.rstrip("/"), token)
    if saved_path().exists() and not (os.environ.get("CARLOS_DATA") and layout.format.exists()):
        login = _saved()
        return login._replace(token=token or login.token)
    if sys.platform != "linux":
        raise NoBox("no box is known", "sign in to one with `carlos auth login URL`")
    from carlos.base.home import running_console

    if url := running_console(layout):
        return Login(url, token or layout.operator_token.read_text().strip())
    raise NoBox(
        f"no box is running on {layout.root}",
        "start one with `carlos serve`, set CARLOS_DATA, or see `carlos auth login`",
    )


def _saved() -> Login:
    try:
        saved = json.loads(read_text(saved_path()))
        return Login(str(saved["url"]), str(saved["token"]))
    except (ValueError, KeyError, TypeError):
        raise CarlosError(f"{saved_path()} is damaged", "run `carlos auth login` again") from None
