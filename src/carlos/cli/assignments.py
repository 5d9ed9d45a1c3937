"""Variables as people give them: as arguments, on standard input, or in a .env file."""

import getpass
import io
import re
import sys
from pathlib import Path

from carlos.base.texts import STDIN, read_text
from carlos.model import names
from carlos.model.errors import BadInput

_REFERENCE = re.compile(
    r"\$(?P<bare>\w+)"
    r"|\$\{(?P<name>\w+)(?:(?P<colon>:?)-(?P<default>(?>(?:[^{}]|\{[^{}]*\})*)))?\}",
    re.ASCII,
)
_SECRET_NAME = re.compile(
    r"(SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|(API|ACCESS|PRIVATE|SECRET)KEY)S?\d*(_|$)"
    r"|(TOKEN|_PWD|(^|_)(KEYS?|PASS|SALT|PEPPER|DSN|WEBHOOK_URL))\d*(_|$)"
)
# These say something about a secret, or are meant for the browser.
_SETTING_NAME = re.compile(
    r"_(FILE|PATH|DIR|ID|NAME|PREFIX|HEADER|LENGTH|ROUNDS|TTL|TIMEOUT|LIFETIME|EXPIRY|SECONDS"
    r"|MINUTES|HOURS|DAYS|ENABLED|REQUIRED)$|^(?!.*(SECRET|PASSW|PRIVATE)).*(PUBLIC|PUBLISHABLE)_"
)
_SECRET_VALUE = re.compile(r"://[^/:\s]*+:[^/@\s]++@|PRIVATE KEY-----|(?i:\bpassword=)")


def from_arguments(pairs: list[str], *, secret: bool = False) -> dict[str, str]:
    """Parse NAME=VALUE arguments. A secret's name alone takes its value from standard input."""
    variables = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals and not (secret and (len(pairs) == 1 or sys.stdin.isatty())):
            shown = "argument" if secret else f"variable {pair!r}"
            alone = ", or one NAME with its value on standard input" if secret else ""
            raise BadInput(f"bad {shown}", f"expected NAME=VALUE{alone}")
        names.environment({name: ""}, secret=secret)
        variables[name] = value if equals else _ask_for(name)
    return names.environment(variables, secret=secret)


def or_stdin(path: Path) -> Path:
    return STDIN if str(path) == "-" else path


def from_file(path: Path) -> tuple[dict[str, str], set[str]]:
    """Return a file's variables, and the names of those that plainly hold secrets.

    An error never quotes a value.
    """
    from dotenv.parser import parse_stream

    variables: dict[str, str] = {}
    secrets: set[str] = set()
    bindings = list(parse_stream(io.StringIO(read_text(or_stdin(path)))))
    defined = {binding.key for binding in bindings}
    for binding in bindings:
        name, value, text = binding.key, binding.value, binding.original.string
        line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        try:
            if binding.error or (name and value is None):
                raise BadInput("it is not NAME=VALUE", "check its quotes")
            if not name or value is None:
                continue
            _refuse_curly_quotes(text)
            used: set[str] = set()
            if not re.match(r"[^=]*=\s*'", text):
                # The parser would make \$ and \\$ alike, so a NUL stands for the first meanwhile.
                marked = re.sub(r"\\.", lambda pair: "\0" if pair[0] == r"\$" else pair[0], text)
                value, used = _expand(str(next(parse_stream(io.StringIO(marked))).value), variables)
            for early in sorted((used & defined) - {name, *variables})[:1]:
                raise BadInput(f"it uses {early}, which is set further down", "swap the lines")
            variables |= names.environment({name: value.replace("\0", "$")}, secret=True)
            if holds_secret(name, value) or used & secrets:
                secrets.add(name)
        except BadInput as error:
            raise BadInput(f"line {line} of {path}: {error.message}", error.hint) from None
    if not variables:
        raise BadInput(f"{path} sets no variable", "expected lines like NAME=VALUE")
    return names.environment(variables, secret=True), secrets


def holds_secret(name: str, value: str) -> bool:
    name = name.upper()
    is_named_so = _SECRET_NAME.search(name) and not _SETTING_NAME.search(name)
    return bool(is_named_so or _SECRET_VALUE.search(value))


def _expand(value: str, variables: dict[str, str]) -> tuple[str, set[str]]:
    """Return the value with its references filled in, and the names that it refers to."""
    used, added = set(), 0

    def fill(reference: re.Match[str]) -> str:
        nonlocal added
        name, default = reference["bare"] or reference["name"], reference["default"]
        used.add(name)
        is_set = variables.get(name) if reference["colon"] else name in variables
        if default is not None and not is_set:
            return _REFERENCE.sub(fill, default)
        added += len(filled := variables.get(name, reference[0]))
        names.require_room(added)
        return filled

    return _REFERENCE.sub(fill, value), used


def _refuse_curly_quotes(line: str) -> None:
    if re.match("[^=]*=\\s*[\u2018\u201c]", line):
        raise BadInput("its value starts with a curly quote", "use straight quotes")


def _ask_for(name: str) -> str:
    if sys.stdin.isatty():
        value = getpass.getpass(f"{name} (one line): ")
        if value.startswith("-----BEGIN") and "-----END" not in value:
            raise BadInput("the prompt takes one line", f"use `secrets set {name} < FILE`")
    else:
        value = read_text(STDIN, names.MAX_ENVIRONMENT_BYTES).removesuffix("\n")
    if not value:
        raise BadInput("no value came on standard input", "for an empty one, write NAME=")
    return value
