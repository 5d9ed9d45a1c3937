"""This machine's settings for package indexes. Builds are given them, and apps are not.

uv reads none of pip's settings, so those are translated for it.
"""

import configparser
import os
import re
import shutil
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from carlos.base import files
from carlos.base.texts import as_toml
from carlos.model.errors import CarlosError

_VARIABLES = re.compile(
    r"(?i)(UV|PIP|NPM_CONFIG)_\w+|(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)"
    r"|NETRC|NODE_EXTRA_CA_CERTS|(REQUESTS|CURL)_CA_BUNDLE"
)
_NAMES_A_CACHE = re.compile("(?i).*CACHE.*")  # one that builds shared could be poisoned
_AS_VARIABLES = {"cert": "SSL_CERT_FILE", "client-cert": "SSL_CLIENT_CERT", "proxy": "ALL_PROXY"}
_NAMES = ("index-url", "extra-index-url", "no-index", "find-links", "trusted-host", *_AS_VARIABLES)


def variables() -> dict[str, str]:
    homes = {
        "XDG_CONFIG_HOME": str(_config_home()),
        "NPM_CONFIG_USERCONFIG": str(Path.home() / ".npmrc"),
    }
    return homes | {
        name: value
        for name, value in os.environ.items()
        if _VARIABLES.fullmatch(name) and not _NAMES_A_CACHE.fullmatch(name)
    }


def require_node() -> None:
    if not shutil.which("npm"):
        raise CarlosError(
            "this project needs Node, and the box has no npm",
            "install Node.js on the box, in the PATH of `carlos serve`",
        )


def named_paths() -> Iterator[Path]:
    """The paths of uv itself, and of what the box's variables and pip's settings name."""
    yield Path(find_uv_bin())
    values = [value for name, value in variables().items() if name != "XDG_CONFIG_HOME"]
    for value in (*values, *_pip_settings().values()):
        words = (word.removeprefix("file://") for word in (value, *re.split(r"[\s,]", value)))
        yield from (Path(word) for word in words if word.startswith("/"))


def settings() -> list[Path]:
    """The settings files that a build may read, even if they lie in the private data directory."""
    home = _config_home()
    paths = [home / "uv", home / "pip", *filter(os.path.isfile, named_paths())]
    return [path.resolve() for path in paths if os.access(path, os.R_OK)]


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _pip_settings() -> dict[str, str]:
    """The settings in the pip.conf files. Only the box's own variables choose those files."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return {}
    paths = [directory / "pip/pip.conf" for directory in _system_directories()]
    paths.append(Path("/etc/pip.conf"))
    users = [Path.home() / ".pip/pip.conf", _config_home() / "pip/pip.conf"]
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
    pip = _pip_settings()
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
