"""Parses carlos.toml, in which a project says how it runs and what its app's settings are.

Commands read it to find their app, so it does without the records, which are slow to import.
"""

import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from typing import Any

from carlos.model import names
from carlos.model.errors import BadInput
from carlos.model.procfile import ROLES
from carlos.model.schedules import MAX_SCHEDULES, Cron
from carlos.model.screen import path_globs
from carlos.model.sizes import parse_cpu_limit, parse_disk_limit, parse_memory_limit
from carlos.model.times import parse_duration
from carlos.model.toml_lines import Keys, line_of, parse_toml

NAME = "carlos.toml"
MAX_BYTES = 64 * 1024
_MOST_PATHS = 100
_LONGEST_NAME = 255  # in bytes, as file systems allow


@dataclass(frozen=True)
class ProjectFile:
    app: str | None = None
    python: str | None = None
    keep: list[str] = field(default_factory=list)  # a trailing slash says that it is a folder
    cache: list[str] = field(default_factory=list)
    processes: dict[str, str] = field(default_factory=dict)
    workers: dict[str, bool] = field(default_factory=dict)  # whether each line runs beside web
    static: dict[str, str] = field(default_factory=dict)  # "/" or "/static" -> "dist" or "."
    single_page: bool | None = None
    env: dict[str, str] = field(default_factory=dict)
    schedules: dict[str, dict[str, Any]] = field(default_factory=dict)  # each Schedule's fields
    settings: dict[str, Any] = field(default_factory=dict)  # of `apps set`; sizes are in bytes
    text: str = field(default="", compare=False, repr=False)


class _Misplaced(BadInput):
    """A mistake, with the keys that lead to it."""

    keys: Keys = ()


def parse_project_file(text: str) -> ProjectFile:
    """Parse the file. Raises BadInput, which names the line of the first mistake."""
    document = parse_toml(text, NAME)
    with naming_the_line(text):
        values = _fields(document, _KEYS)
    settings = {key: values.pop(key) for key in _SETTINGS if key in values}
    return ProjectFile(**values, settings=settings, text=text)


@contextmanager
def naming_the_line(text: str, *keys: str) -> Iterator[None]:
    """Add the line of a key to any BadInput that is raised about it."""
    try:
        yield
    except BadInput as error:
        path = keys + (error.keys if isinstance(error, _Misplaced) else ())
        hint = error.hint
        if len(path) > 1 and path[-1] in _KEYS:
            hint = f"move {path[-1]} above the first [table]"
        raise BadInput(f"line {line_of(text, path)} of {NAME}: {error.message}", hint) from None


@contextmanager
def _below(key: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        placed = _Misplaced(error.message, error.hint)
        placed.keys = (key, *(error.keys if isinstance(error, _Misplaced) else ()))
        raise placed from None


def _table(value: object, read: Callable[[str, Any], tuple[str, Any]]) -> dict[str, Any]:
    """Check a table. `read` checks one key and its value, and returns them as they are stored."""
    if not isinstance(value, dict):
        raise BadInput("this is not a table", "write its name like [env], with its keys below")
    table = {}
    for key, item in value.items():
        with _below(key):
            name, checked = read(key, item)
            if name in table:
                raise BadInput(f"{name!r} appears twice")
            table[name] = checked
    return table


def _fields(value: object, readers: dict[str, Callable[[Any], Any]]) -> dict[str, Any]:
    return _table(value, lambda key, item: (_known(key, readers), readers[key](item)))


def _known(key: str, known: Collection[str]) -> str:
    if key not in known:
        near = get_close_matches(key[:80].lower(), known, 1, 0.7)
        hint = f"did you mean {near[0]}?" if near else f"expected one of {', '.join(sorted(known))}"
        raise BadInput(f"unknown key {key[:80]!r}", hint)
    return key


def _text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise BadInput("the value is not text", 'write it in quotes, like "this"')
    return str(value)


def _texts(value: object) -> list[str]:
    if not isinstance(value, list):
        raise BadInput("the value is not a list", 'write it like ["one", "two"]')
    return [_text(item) for item in value]


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise BadInput("the value is not true or false", "write one of those, without quotes")
    return value


def _python(value: object) -> str:
    if not re.fullmatch(r"3(\.[0-9]{1,3}){1,2}", version := _text(value)):
        raise BadInput(f"bad Python version {version[:80]!r}", 'expected one like "3.13"')
    return version


def _swap(value: object) -> str:
    if (swap := _text(value)) not in ("overlap", "hold"):
        raise BadInput(f"bad swap {swap[:80]!r}", "expected overlap or hold")
    return swap


def _sleep(value: object) -> str:
    if (sleep := _text(value)) not in ("stop", "suspend"):
        raise BadInput(f"bad sleep {sleep[:80]!r}", "expected stop or suspend")
    return sleep


def _path(value: object) -> str:
    """A path inside the project, normalised."""
    given = _text(value)
    if not given.isprintable():
        raise BadInput(
            f"the path {given[:80]!r} holds an unseen character", "write / in place of \\"
        )
    path = posixpath.normpath(given.replace("\\", "/"))
    if not 0 < len(given) <= 1024 or re.match(r"/|~|[A-Za-z]:|\.\.(/|$)", path):
        raise BadInput(
            f"the path {given[:80]!r} is not inside the project", 'expected one like "data/files"'
        )
    if any(len(name.encode()) > _LONGEST_NAME for name in path.split("/")):
        raise BadInput(f"the path {given[:80]!r} has too long a name")
    if given != given.strip() or "*" in given:
        raise BadInput(f"bad path {given[:80]!r}", "expected no * and no space at either end")
    return path


def _own_paths(value: object) -> list[str]:
    paths = {_path(one): "/" * one.endswith(("/", "\\")) for one in _texts(value)}
    if "." in paths:
        raise BadInput("that is the whole project", "name the files or folders that the app writes")
    if len(paths) > _MOST_PATHS:
        raise BadInput("too many paths", f"expected at most {_MOST_PATHS}")
    return [path + slash for path, slash in paths.items()]


def _command(value: object) -> str:
    return names.command_line(_text(value))


def _line_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9_-]{1,64}", name):
        raise BadInput(f"bad name {name[:80]!r}", "expected one like web, build or worker")
    alike = [role for role in ROLES if abs(len(role) - len(name)) < 2]
    if name not in ROLES and (near := get_close_matches(name, alike, 1, 0.66)):
        raise BadInput(f"unknown key {name!r}", f"did you mean {near[0]}?")
    return name


def _worker(name: str, value: object) -> tuple[str, bool]:
    if name in ROLES:
        raise BadInput(f"{name} is not a worker", "name another line, such as mailer")
    return _line_name(name), _switch(value)


def _static(prefix: str, directory: object) -> tuple[str, str]:
    if not (re.fullmatch(r"/|(/[^/*?#%\\\s.][^/*?#%\\\s]*|/\.well-known)+/?", prefix)):
        raise BadInput(f"bad URL path {prefix[:80]!r}", 'expected one like "/static" or "/"')
    return prefix.removesuffix("/") or "/", _path(directory)


def _variable(name: str, value: object) -> tuple[str, str]:
    if name in _KEYS:
        raise BadInput(f"{name} is a key of {NAME}, and not a variable")
    text = str(value).lower() if isinstance(value, bool) else _text(value)
    return name, names.environment({name: text})[name]


def _schedule(name: str, value: object) -> tuple[str, dict[str, Any]]:
    names.timer_name(name)
    if not isinstance(value, dict):
        raise BadInput("a schedule needs a table with its name, like [schedules.digest]")
    given = _fields(value, _SCHEDULE)
    if ("path" in given) == ("command" in given):
        raise BadInput(f"the schedule {name} takes exactly one of path and command")
    if ("every" in given) == ("cron" in given):
        raise BadInput(f"the schedule {name} takes exactly one of every and cron")
    if "cron" in given:
        with _below("tz"):
            given["tz"] = Cron.parse("@daily", given.get("tz"), 0).zone
    elif "tz" in given:
        with _below("tz"):
            raise BadInput("tz means nothing to every", "use it with cron")
    return name, given


def _schedules(value: object) -> dict[str, Any]:
    if isinstance(value, list):
        raise BadInput("a schedule needs a table with its name, like [schedules.digest]")
    if len(schedules := _table(value, _schedule)) > MAX_SCHEDULES:
        raise BadInput("too many schedules", f"expected at most {MAX_SCHEDULES}")
    return schedules


_SCHEDULE: dict[str, Callable[[Any], Any]] = {
    "path": lambda value: names.request_path(_text(value)),
    "command": _command,
    "every": lambda value: parse_duration(_text(value)),
    "cron": lambda value: Cron.parse(_text(value), None, 0).line,
    "tz": _text,
}
_SETTINGS: dict[str, Callable[[Any], Any]] = {
    "sidecar": _switch,
    "health": lambda value: names.request_path(_text(value)),
    "swap": _swap,
    "sleep": _sleep,
    "passive": lambda value: path_globs(_texts(value)),
    "block": lambda value: path_globs(_texts(value)),
    "replicate": _switch,
    "confirm_writes": _switch,
    "warm": _switch,
    "memory": lambda value: parse_memory_limit(_text(value)),
    "disk": lambda value: parse_disk_limit(_text(value)),
    "cpu": lambda value: parse_cpu_limit(str(value) if isinstance(value, float) else _text(value)),
    "webhook": _text,
}
_KEYS: dict[str, Callable[[Any], Any]] = {
    "app": lambda value: names.app_name(_text(value)),
    "python": _python,
    "keep": _own_paths,
    "cache": _own_paths,
    "processes": partial(_table, read=lambda name, line: (_line_name(name), _command(line))),
    "workers": partial(_table, read=_worker),
    "static": partial(_table, read=_static),
    "single_page": _switch,
    "env": partial(_table, read=_variable),
    "schedules": _schedules,
    **_SETTINGS,
}
