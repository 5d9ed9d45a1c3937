"""Parses a crontab, with the meaning that cron gives it, into schedules that run commands."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from string import Template
from typing import Any

from carlos.model import names
from carlos.model.errors import BadInput
from carlos.model.schedules import MAX_SCHEDULES, Cron

_VARIABLE = re.compile(r"([A-Za-z_]\w*)\s*=\s*(.*)", re.ASCII)
_JOB = re.compile(r"(@\S+|(?:\S+\s+){4}\S+)\s+(.+)")
_USER = re.compile(r"(root|www-data|nobody|deploy|ubuntu|admin|apache|nginx)\s")
_OLD_MACHINES_PATH = re.compile(
    r"""(?<![\w/:.~$}-])
    (?: /(?:home|srv|var|opt|root|app|tmp|data|mnt)(?![\w.-])
      | (?:~|\$HOME|\$\{HOME\})/
      | (?:\./)?\.?v?env/bin/
    ) [^\s;&|'")]*""",
    re.VERBOSE,
)
_SYSTEM_PYTHON = re.compile(r"(?<![\w/])/usr/(?:local/)?bin/python[\d.]*")
_FETCH = re.compile(r"\s*(?:\S*/)?(?:curl|wget)\s")
_SUFFIX = re.compile(r"\.(py|[cm]?[jt]s|(ba)?sh|rb|pl|php)$")
_MOST_ERRORS = 20
_OF_CRON = {"PATH", "SHELL", "HOME", "LOGNAME", "RANDOM_DELAY"}
# Words that say how a job is started, and not what it is.
_LAUNCHERS = re.compile(
    r"(python[\d.]*|node|bash|sh|env|nice|ionice|timeout|flock|exec|npm|npx|yarn|pnpm|uv|poetry"
    r"|pipenv|run|manage|django-admin|flask|cd|source|activate|chronic|bun|deno|perl|php|artisan"
    r"|ruby|bundle|rake|rails|[\d-].*|)"
)


@dataclass
class Crontab:
    schedules: dict[str, dict[str, Any]] = field(default_factory=dict)  # as the API takes them
    warnings: list[str] = field(default_factory=list)


class BadLines(BadInput):
    """The lines that cannot be taken. Its own words are those of the first."""

    def __init__(self, errors: list[BadInput]) -> None:
        super().__init__(errors[0].message, errors[0].hint)
        self.errors = errors


def parse_crontab(text: str, file: str, zone: str | None) -> Crontab:
    """Parse a whole file, or raise BadLines."""
    crontab, variables = Crontab(), {"CRON_TZ": Cron.parse("@daily", zone, 0).zone}
    errors: list[BadInput] = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        where = f"line {number} of {file}"
        try:
            if line and not line.startswith("#"):
                crontab.warnings += [f"{where}: {one}" for one in _take(line, variables, crontab)]
        except BadInput as error:
            errors.append(BadInput(f"{where}: {error.message}", error.hint))
    if errors:
        raise BadLines(errors[:_MOST_ERRORS])
    if not crontab.schedules:
        raise BadInput(f"{file} has no job", "expected lines like 0 3 * * * python clean.py")
    return crontab


def _take(line: str, variables: dict[str, str], crontab: Crontab) -> list[str]:
    """Add one line to the variables or the schedules. Returns its warnings."""
    if "\xa0" in line:
        raise BadInput("it holds a no-break space", "type a plain space in its place")
    if variable := _VARIABLE.fullmatch(line):
        return _set(variable[1], re.sub(r"""^(['"])(.*)\1$""", r"\2", variable[2]), variables)
    if line.startswith("@reboot"):
        raise BadInput("@reboot has no time", "put that command in a release: or worker: line")
    if not (job := _JOB.fullmatch(line)):
        raise BadInput("it is neither NAME=VALUE nor a job", "expected five fields and a command")
    cron, command = Cron.parse(job[1], variables["CRON_TZ"], 0), _command(job[2])
    if len(crontab.schedules) == MAX_SCHEDULES:
        raise BadInput("there are too many jobs", f"an app has at most {MAX_SCHEDULES} schedules")
    env = {name: value for name, value in variables.items() if name != "CRON_TZ"}
    stem = _name_for(job[2])
    candidates = (stem + f"-{number}" * (number > 1) for number in count(1))
    name = next(name for name in candidates if name not in crontab.schedules)
    crontab.schedules[name] = {"command": command, "env": env, "cron": cron.line, "tz": cron.zone}
    return list(_doubts(command, env))


def _doubts(command: str, env: dict[str, str]) -> Iterator[str]:
    """The ways in which a command will not work as it did on the old machine."""
    expanded = Template(command).safe_substitute(env)
    if paths := dict.fromkeys(_OLD_MACHINES_PATH.findall(expanded)):
        yield (
            f"the command uses the old machine's {' and '.join(paths)}; "
            "it runs in the project's folder, "
            "with the app's PATH and $TMPDIR, and its output goes to the log"
        )
    if python := _SYSTEM_PYTHON.search(expanded):
        yield f"{python[0]} does not have the app's packages; write python in its place"
    if _FETCH.match(expanded):
        yield (
            "if that URL is the app's own, each run counts as a visit, which the forecast leaves "
            "out; `carlos schedule set --path` sends a POST that does not"
        )


def _set(name: str, value: str, variables: dict[str, str]) -> list[str]:
    if name in ("MAILTO", "MAILFROM"):
        return [f"{name} is left out; to hear of a job that fails, use `carlos apps set --webhook`"]
    if name in _OF_CRON:
        return [f"{name} is left out, as the box has its own"]
    if name == "CRON_TZ":
        value = Cron.parse("@daily", value, 0).zone
    variables |= names.environment({name: value})
    if name == "TZ" and value != variables["CRON_TZ"]:
        return ["TZ is given to the commands, and only CRON_TZ or --tz moves their times"]
    return []


def _command(text: str) -> str:
    """The shell's line for a job. As in cron, a bare % ends the command and begins its input."""
    if user := _USER.match(text):
        raise BadInput(f"{user[1]!r} looks like a user, as in /etc/crontab", "remove that column")
    if re.match(r"[*\d][\d*/,-]*\s", text):
        raise BadInput("it has a sixth field", "expected five, with no seconds or year")
    command, *lines = (part.replace(r"\%", "%") for part in re.split(r"(?<!\\)%", text))
    if lines and (re.search(r"""\+\S*$""", command) or not _is_whole(command)):
        raise BadInput("a bare % ends the command there, as in cron", r"write \% in its place")
    if not _is_whole(command):
        raise BadInput("the command has a quote that is not closed, or ends in a backslash")
    if lines:
        given = "\n".join(lines).removesuffix("\n")
        command = f"exec <<< {shlex.quote(given)}; {command}"  # last, as it may end in a comment
    return names.command_line(command)


def _is_whole(command: str) -> bool:
    try:
        shlex.split(command, comments=True)
    except ValueError:
        return False
    return True


def _name_for(command: str) -> str:
    """A name from the first word that says what a job does, such as clearsessions."""
    last = re.split(r"&&|;", re.split(r"[|>%#]", command)[0].rstrip("; "))[-1]
    for word in last.split():
        stem = _SUFFIX.sub("", word.strip("'\"").rpartition("/")[2]).lower()
        if "=" not in word and not word.endswith(".lock") and not _LAUNCHERS.fullmatch(stem):
            return re.sub(r"[^a-z0-9]+", "-", stem)[:28].strip("-") or "job"
    return "job"
