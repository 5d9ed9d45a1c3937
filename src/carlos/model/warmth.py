"""Which apps can start warm, and what a member is told of their template."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

# The interpreter and the C library read these as they start, where no template can see it.
_READ_AT_START = re.compile(r"(PYTHON|LD_|LC_|MALLOC_|GLIBC_|OPENSSL_)\w*|LANG|TZ|PATH")
_ONE_COMMAND = re.compile(r"(?:exec\s+)?(?P<line>(?P<program>[\w.-]+)(?P<rest>\s[^;&|<>`()]*)?)")
_PYTHONS_ARGUMENTS = re.compile(r"\s+(-u\s+)?(-m\s+\S|[^-\s]).*")
_UNSUITED = {
    "gevent": "must patch the standard library before anything imports it",
    "eventlet": "must patch the standard library before anything imports it",
    "multiprocessing.synchronize": "needs /dev/shm, which warm instances would share",
    "multiprocessing.shared_memory": "needs /dev/shm, which warm instances would share",
}


@dataclass(frozen=True)
class TemplateStatus:
    state: Literal["none", "starting", "ready", "unsuited"] = "none"
    version: str | None = None
    reason: str | None = None  # why starts are plain
    modules: int = 0
    left_out: list[str] = field(default_factory=list)
    memory_bytes: int = 0
    warm_starts: int = 0


def one_command(web: str) -> tuple[str, str] | None:
    """The program and the command of a `web:` line, if a template could run it."""
    if not (match := _ONE_COMMAND.fullmatch(web.strip())):
        return None
    is_python = match["program"].startswith("python")
    if is_python and not _PYTHONS_ARGUMENTS.fullmatch(match["rest"] or ""):
        return None
    return match["program"], match["line"]


def read_at_start(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if _READ_AT_START.fullmatch(name)}


def differing_at_start(instances: Mapping[str, str], templates: Mapping[str, str]) -> str | None:
    """A variable that Python reads at its start, if an instance's differs from its template's."""
    differing = {name for name, _ in instances.items() ^ templates.items()}
    return min(filter(_READ_AT_START.fullmatch, differing), default=None)


def why_unsuited(modules: Collection[str]) -> str | None:
    return next((f"{name} {why}" for name, why in _UNSUITED.items() if name in modules), None)
