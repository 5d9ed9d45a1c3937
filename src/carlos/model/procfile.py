"""Parses a Procfile, which has one `name: command` on each line."""

import re

from carlos.model.errors import BadInput

NAME = "Procfile"
ROLES = ("web", "build", "release", "sidecar")
MAX_BYTES = 64 * 1024
EXAMPLE = "expected a line like web: gunicorn app:app --bind 127.0.0.1:$PORT"


def parse_procfile(text: str) -> dict[str, str]:
    commands: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        where = f"line {number} of the {NAME}"
        if not (match := re.fullmatch(r"([A-Za-z0-9_-]+)\s*:\s*([^\0]+)", line)):
            raise BadInput(f"{where} is not `name: command`", EXAMPLE)
        name, command = match[1].lower(), match[2]
        if name in commands:
            raise BadInput(f"{where} is a second {name}: line", "join commands with &&")
        if "\xa0" in command:
            raise BadInput(f"{where} holds a no-break space", "type a plain space in its place")
        if command.endswith("\\"):
            raise BadInput(f"{where} ends in a backslash", "a command must fit on one line")
        commands[name] = command
    return commands


def workers_of(commands: dict[str, str], chosen: dict[str, bool]) -> list[str]:
    """The lines that run beside web:, given those that carlos.toml turns on or off."""
    for name in chosen.keys() - commands.keys():
        raise BadInput(f"[workers] in carlos.toml names {name}, and there is no such line")
    return [name for name in commands if chosen.get(name, name in ("worker", "clock"))]


def unused_lines(commands: dict[str, str], workers: list[str]) -> list[str]:
    return [
        f"the {name}: line is not started by itself; use `carlos run {name}`, or put "
        f"{name} = true under [workers] in carlos.toml"
        for name in commands
        if name not in (*ROLES, *workers)
    ]
