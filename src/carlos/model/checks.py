"""The result of one check by `carlos doctor`, and the oldest versions that pass."""

import re
from dataclasses import dataclass
from typing import Literal

# SQLite can check a single table from 3.33, and bash reads `&>>` and `|&` from 4.0.
_OLDEST = {"python": "3.11", "sqlite": "3.33", "bash": "4.0", "caddy": "2.6", "etcd": "3.4"}


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str


def check_version(name: str, said: str) -> Check:
    """Check that a program is new enough. `said` is what it printed as its version."""
    if not (found := re.search(r"\d+(\.\d+)+", said)):
        return Check(name, "warning", "it does not say which version it is")
    version, oldest = found[0], _OLDEST.get(name, "0")
    if [*map(int, version.split("."))] < [*map(int, oldest.split("."))]:
        return Check(name, "failed", f"version {version} is too old; install {oldest} or newer")
    return Check(name, "ok", f"version {version}")
