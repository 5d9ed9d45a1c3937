"""pip's settings for package indexes, passed on to uv, which reads none of them."""

import configparser
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from carlos.base import files
from carlos.base.texts import as_toml
from carlos.model.errors import CarlosError

_AS_VARIABLES = {"cert": "SSL_CERT_FILE", "client-cert": "SSL_CLIENT_CERT", "proxy": "ALL_PROXY"}
_NAMES = ("index-url", "extra-index-url", "no-index", "find-links", "trusted-host", *_AS_VARIABLES)


def config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def of_machine() -> dict[str, str]:
    """The settings in the pip.conf files. Only the box's own variables choose those files."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return {}
    paths = [directory / "pip/pip.conf" for directory in _system_directories()]
    paths.append(Path("/etc/pip.conf"))
    users = [Path.home() / ".pip/pip.conf", config_home() / "pip/pip.conf"]
    paths += [Path(named)] if Path(named).is_file() else users
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in paths:
        parser = configparser.RawConfigParser()
        try:
            parser.read(path, "utf-8-sig")
        except (configparser.Error, UnicodeDecodeError):
            # The parser's message would quote a line, which may hold a password.
            raise CarlosError(f"the box's {path} cannot be read", "see `pip config list`") from None
        for section in filter(parser.has_section, sections):
            for name, value in parser.items(section):
                sections[section][name.replace("_", "-").removeprefix("--")] = value
    found = sections["global"] | sections["install"]
    home = f"{Path.home()}/"
    return {name: re.sub(r"(?<!\S)~/", home, found[name]) for name in _NAMES if found.get(name)}


def give_to_uv(variables: Mapping[str, str], directory: Path, has_index: bool) -> dict[str, str]:
    """Write pip's settings to `directory`, and return a build's variables with it named.

    They join the machine's uv.toml, which has the lowest rank, so uv's own settings come first.
    """
    pip = of_machine()
    for name in _NAMES:
        if value := variables.get(f"PIP_{name.upper().replace('-', '_')}"):
            pip[name] = value
    indexes: list[Any] = [{"url": url} for url in pip.get("extra-index-url", "").split()]
    if "index-url" in pip and not has_index:
        indexes.append({"url": pip["index-url"], "default": True})
    # pip passes over a directory that is missing, where uv would fail.
    links = [
        at for at in pip.get("find-links", "").split() if "://" in at or os.access(at, os.F_OK)
    ]
    hosts = pip.get("trusted-host", "").split()

    settings = _machines_uv_settings()
    for name, more in (("index", indexes), ("find-links", links), ("allow-insecure-host", hosts)):
        if more:
            settings[name] = [*settings.get(name, []), *more]
    if pip.get("no-index", "").lower() in ("1", "y", "yes", "t", "true", "on"):
        settings["no-index"] = True
    files.write(directory / "uv/uv.toml", as_toml(settings).encode())
    given = {variable: pip[name] for name, variable in _AS_VARIABLES.items() if name in pip}
    return {**given, **variables, "XDG_CONFIG_DIRS": str(directory)}


def _machines_uv_settings() -> dict[str, Any]:
    for directory in (*_system_directories(), Path("/etc")):
        if (path := directory / "uv/uv.toml").is_file():
            try:
                return tomllib.loads(path.read_text("utf-8-sig"))
            except (OSError, ValueError) as error:
                raise CarlosError(f"the box's {path} cannot be read: {error}") from None
    return {}


def _system_directories() -> list[Path]:
    return list(map(Path, (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")))
