"""This machine's settings for package indexes. Builds are given them, and apps are not.

uv reads none of pip's settings, so those are translated for it. A build that is not to have the
operator's credentials gets no variable, address or file that holds one.
"""

import configparser
import os
import re
import shutil
import sys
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
_NAMES_A_CREDENTIAL = (
    r"(?:_auth|auth_?token|token|password|username|credentials?|netrc|key(?:file)?|client.cert)"
)
# A password in an address, a query, or a part of a path that looks like a token.
_HOLDS_A_CREDENTIAL = re.compile(
    r"://[^\s/]*@|^[^\s/]*:[^\s/]*@|https?://\S*(\?|/(?=[\w-]*(\d|[A-Z]))(?=[\w-]*[a-z])[\w-]*\w{16})"
)
_SETS_A_CREDENTIAL = re.compile(rf"(?im)^[^#;=\n]*{_NAMES_A_CREDENTIAL}(_dir)?\s*=")
_OF_NPM = ("/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc")
_AS_VARIABLES = {"cert": "SSL_CERT_FILE", "client-cert": "SSL_CLIENT_CERT", "proxy": "ALL_PROXY"}
_NAMES = ("index-url", "extra-index-url", "no-index", "find-links", "trusted-host", *_AS_VARIABLES)


def variables(*, with_credentials: bool) -> dict[str, str]:
    homes = {
        "XDG_CONFIG_HOME": str(_config_home()),
        "NPM_CONFIG_USERCONFIG": str(Path.home() / ".npmrc"),
    }
    found = homes | {
        name: value
        for name, value in os.environ.items()
        if _VARIABLES.fullmatch(name) and not _NAMES_A_CACHE.fullmatch(name)
    }
    if with_credentials:
        return found
    if any(map(_holds_credentials, _users_files())):
        del found["XDG_CONFIG_HOME"]
    return _without_credentials(found)


def files_with_credentials() -> list[Path]:
    """The settings files that no app may read, even if they lie in /etc."""
    shared = set(named_paths(with_credentials=False))
    named = [path for path in named_paths(with_credentials=True) if path not in shared]
    found = filter(_holds_credentials, (*_users_files(), *_systems_files()))
    return [*found, *filter(os.path.isfile, named)]


def require_node() -> None:
    if not shutil.which("npm"):
        raise CarlosError(
            "this project needs Node, and the box has no npm",
            "install Node.js on the box, in the PATH of `carlos serve`",
        )


def named_paths(*, with_credentials: bool) -> Iterator[Path]:
    """The paths of uv itself, and of what the box's variables and pip's settings name."""
    yield Path(find_uv_bin())
    given = variables(with_credentials=with_credentials)
    values = [value for name, value in given.items() if name != "XDG_CONFIG_HOME"]
    pip = _pip_settings()
    for value in (*values, *(pip if with_credentials else _without_credentials(pip)).values()):
        words = (word.removeprefix("file://") for word in (value, *re.split(r"[\s,]", value)))
        yield from (Path(word) for word in words if word.startswith("/"))


def settings(*, with_credentials: bool) -> list[Path]:
    """The settings files that a build may read, even if they lie in the private data directory."""
    paths = [*filter(os.path.isfile, named_paths(with_credentials=with_credentials))]
    if with_credentials:
        paths += [_config_home() / "uv", _config_home() / "pip", *_systems_files()]
    else:
        paths += [path for path in _users_files() if not _holds_credentials(path)]
    return [path.resolve() for path in paths if os.access(path, os.R_OK)]


def _without_credentials(values: Mapping[str, str]) -> dict[str, str]:
    kept = {}
    for name, value in values.items():
        words = [word for word in value.split() if not _HOLDS_A_CREDENTIAL.search(word)]
        is_secret = re.search(rf"(?i){_NAMES_A_CREDENTIAL}(_dir)?$", name)
        names_settings = re.search(r"(?i)config(_file)?$", name)
        if words and not (is_secret or (names_settings and _holds_credentials(Path(value)))):
            kept[name] = value if words == value.split() else " ".join(words)
    return kept


def _holds_credentials(path: Path) -> bool:
    try:
        text = path.read_text(errors="replace")
    except OSError:
        return False
    words = text.split()  # and not at = or quotes, which a password may hold
    return bool(_SETS_A_CREDENTIAL.search(text) or any(map(_HOLDS_A_CREDENTIAL.search, words)))


def _users_files() -> list[Path]:
    return [_config_home() / "uv/uv.toml", _config_home() / "pip/pip.conf"]


def _systems_files() -> list[Path]:
    places = (*_system_directories(), Path("/etc"))
    found = [place / name for place in places for name in ("uv/uv.toml", "pip/pip.conf")]
    nodes = [Path(node).resolve() for node in filter(None, [shutil.which("node")])]
    found += [node.parent.parent / "etc/npmrc" for node in nodes]
    return [*found, Path("/etc/pip.conf"), Path(sys.prefix, "pip.conf"), *map(Path, _OF_NPM)]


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


def give_to_uv(
    variables: Mapping[str, str], directory: Path, has_index: bool, *, with_credentials: bool
) -> dict[str, str]:
    """Write pip's settings to `directory`, and return a build's variables with it named.

    They join the machine's uv.toml, which has the lowest rank, so uv's own settings come first.
    """
    pip = _pip_settings() if with_credentials else _without_credentials(_pip_settings())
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

    settings = _machines_uv_settings(with_credentials=with_credentials)
    for name, more in (("index", indexes), ("find-links", links), ("allow-insecure-host", hosts)):
        if more:
            settings[name] = [*settings.get(name, []), *more]
    if pip.get("no-index", "").lower() in ("1", "y", "yes", "t", "true", "on"):
        settings["no-index"] = True
    files.write(directory / "uv/uv.toml", as_toml(settings).encode())
    given = {variable: pip[name] for name, variable in _AS_VARIABLES.items() if name in pip}
    return {**given, **variables, "XDG_CONFIG_DIRS": str(directory)}


def _machines_uv_settings(*, with_credentials: bool) -> dict[str, Any]:
    for directory in (*_system_directories(), Path("/etc")):
        if (path := directory / "uv/uv.toml").is_file():
            if not with_credentials and _holds_credentials(path):
                break
            try:
                return tomllib.loads(path.read_text("utf-8-sig"))
            except (OSError, ValueError) as error:
                raise CarlosError(f"the box's {path} cannot be read: {error}") from None
    return {}


def _system_directories() -> list[Path]:
    return list(map(Path, (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")))
