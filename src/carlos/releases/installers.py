"""How this machine reaches package indexes. Builds are given this, and apps are not."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from uv import find_uv_bin

_VARIABLES = re.compile(
    r"(?i)(UV|PIP|NPM_CONFIG)_\w+|(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)"
    r"|NODE_EXTRA_CA_CERTS|(REQUESTS|CURL)_CA_BUNDLE"
)
_NAMES_A_CACHE = re.compile("(?i).*CACHE.*")  # one that builds shared could be poisoned


def variables() -> dict[str, str]:
    homes = {
        "XDG_CONFIG_HOME": str(_settings()),
        "NPM_CONFIG_USERCONFIG": str(Path.home() / ".npmrc"),
    }
    return homes | {
        name: value
        for name, value in os.environ.items()
        if _VARIABLES.fullmatch(name) and not _NAMES_A_CACHE.fullmatch(name)
    }


def files() -> Iterator[Path]:
    """uv itself, the installers' settings, and what the variables name."""
    yield from (Path(find_uv_bin()), _settings() / "uv", _settings() / "pip")
    for name, value in variables().items():
        words = (word.removeprefix("file://") for word in (value, *re.split("[ ,]", value)))
        if name != "XDG_CONFIG_HOME":
            yield from (Path(word) for word in words if word.startswith("/"))


def _settings() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
