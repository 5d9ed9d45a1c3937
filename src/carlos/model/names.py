"""Checks the names and values that a member gives. Each check returns the value to store."""

import re
from collections.abc import Mapping

from carlos.model.errors import BadInput

OPERATOR = "operator"  # the account that every box starts with
OWN_ACCOUNT = "-"  # in the API, stands for the token's
MAX_ENVIRONMENT_BYTES = 64 * 1024
_LONGEST_COMMAND = 4096
MAX_RELEASE_BYTES = 1024**3
MAX_RELEASE_ENTRIES = 100_000  # files, directories and links

_LABEL = "[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


def _matching(what: str, value: str, pattern: str, expected: str) -> str:
    if not re.fullmatch(pattern, value):
        shown = value if len(value) <= 80 else f"{value[:80]}..."
        raise BadInput(f"bad {what} {shown!r}", f"expected {expected}")
    return value


def app_name_like(file_name: str) -> str:
    """The name of the app that a folder or an executable stands for. It may be empty."""
    return re.sub("[^a-z0-9]+", "-", file_name.lower())[:63].strip("-")


def app_name(value: str) -> str:
    # An app's name is the first label of its default host.
    return _matching(
        "app name", value, _LABEL, "up to 63 of a-z, 0-9 and inner hyphens, like my-app"
    )


def account_name(value: str) -> str:
    return _matching("account name", value, _LABEL, "up to 63 of a-z, 0-9 and inner hyphens")


def box_name(value: str) -> str:
    return _matching("box name", value, "[a-z0-9][a-z0-9.-]{0,62}", "a-z, 0-9, dots and hyphens")


def label(value: str) -> str:
    return _matching("name", value, r"(\w[\w .@/-]{0,63})?", "up to 64 letters, digits and . @ / -")


def token_id(value: str) -> str:
    if not re.fullmatch("[0-9a-f]{16}", value):  # not shown, as it may be the token itself
        raise BadInput("that is not a token's id", "see `carlos tokens list`")
    return value


def timer_name(value: str, of: str = "schedule") -> str:
    return _matching(
        f"{of} name",
        value,
        "[a-z0-9][a-z0-9-]{0,31}",
        "up to 32 of a-z, 0-9 and hyphens, not starting with a hyphen",
    )


def command_line(value: str) -> str:
    if not (command := value.strip()) or re.search("[\0\ud800-\udfff]", command):
        raise BadInput("that is not a command", 'expected one like "python manage.py check"')
    if "\xa0" in command:
        raise BadInput("the command holds a no-break space", "type a plain space in its place")
    if len(command) > _LONGEST_COMMAND:
        raise BadInput("the command is too long", f"expected at most {_LONGEST_COMMAND} characters")
    return command


def version_name(value: str) -> str:
    return _matching(
        "version",
        value,
        "[A-Za-z0-9][A-Za-z0-9._+-]{0,63}",
        "up to 64 letters, digits and . _ + -, like v1.2.0",
    )


def host_name(value: str) -> str:
    _matching(
        "host",
        value,
        rf"(?ai)(?=.{{1,253}}\.?$){_LABEL}(\.{_LABEL})*\.?",
        "an ASCII name like shop.example.com, with no scheme, port or path",
    )
    return value.lower().removesuffix(".")


def request_path(value: str) -> str:
    return _matching(
        "path",
        value,
        '/[!"$-~]{0,2047}',
        "a percent-encoded path like /jobs/sync, up to 2,048 characters with no space or #",
    )


def environment(variables: Mapping[str, str], *, secret: bool = False) -> dict[str, str]:
    for name, value in variables.items():
        if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
            shown = "" if secret else f" {name[:80]!r}"  # it may be a secret in the wrong place
            raise BadInput(f"bad variable name{shown}", "expected a name like API_URL")
        if name.startswith("CARLOS_"):
            raise BadInput(f"bad variable name {name!r}", "names that start CARLOS_ are the box's")
        if re.search("[\0\ud800-\udfff]", value):
            raise BadInput(f"bad value for {name}", "expected UTF-8 text without a NUL")
    require_room(sum(len(f"{name}={value}".encode()) for name, value in variables.items()))
    return dict(variables)


def require_room(variable_bytes: int) -> None:
    if variable_bytes > MAX_ENVIRONMENT_BYTES:
        raise BadInput("the variables are too large", "expected at most 64 KiB in all")


def printable(text: str) -> str:
    """Text from an app or a visitor, made safe for one line of a terminal or a log."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def plain(line: str) -> str:
    """A line of a program's output, without its colours."""
    return printable(re.sub(r"\x1b\[[0-9;]*m", "", line).expandtabs())
