"""This machine's settings for package indexes. Builds are given them, and apps are not."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from uv import find_uv_bin

from carlos.runtime.releases import pip_settings

_VARIABLES = re.compile(
    r"(?i)(UV|PIP|NPM_CONFIG)_\w+|(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)"
    r"|NETRC|NODE_EXTRA_CA_CERTS|(REQUESTS|CURL)_CA_BUNDLE"
)
_NAMES_A_CACHE = re.compile("(?i).*CACHE.*")  # one that builds shared could be poisoned


def variables() -> dict[str, str]:
    homes = {
        "XDG_CONFIG_HOME": str(pip_settings.config_home()),
        "NPM_CONFIG_USERCONFIG": str(Path.home() / ".npmrc"),
    }
    return homes | {
        name: value
        for name, value in os.environ.items()
        if _VARIABLES.fullmatch(name) and not _NAMES_A_CACHE.fullmatch(name)
    }


def named_paths() -> Iterator[Path]:
    """The paths of uv itself, and of what the box's variables and pip's settings name."""
    yield Path(find_uv_bin())
    values = [value for name, value in variables().items() if name != "XDG_CONFIG_HOME"]
    for value in (*values, *pip_settings.of_machine().values()):
        words = (word.removeprefix("file://") for word in (value, *re.split(r"[\s,]", value)))
        yield from (Path(word) for word in words if word.startswith("/"))


def settings() -> list[Path]:
    """The settings files that a build may read, even if they lie in the private data directory."""
    home = pip_settings.config_home()
    paths = [home / "uv", home / "pip", *filter(os.path.isfile, named_paths())]
    return [path.resolve() for path in paths if os.access(path, os.R_OK)]
