"""Variables as people give them: as arguments, on standard input, or in a .env file."""

import getpass
import io
import re
import sys
from pathlib import Path

from carlos.core import names
from carlos.core.errors import BadInput
from carlos.system.texts import read_text

_STDIN = Path("/dev/stdin")


def from_arguments(pairs: list[str], *, secret: bool = False) -> dict[str, str]:
    """A secret's name alone takes its value from standard input."""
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


def from_file(path: Path, *, secret: bool) -> dict[str, str]:
    """Nothing is expanded: `$NAME` stays as it is. An error never quotes the file."""
    from dotenv.parser import parse_stream

    variables: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(read_text(_STDIN if str(path) == "-" else path))):
        text = binding.original.string
        line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        try:
            if binding.error or (binding.key and binding.value is None):
                raise BadInput("it is not NAME=VALUE", "check its quotes")
            if binding.key and binding.value is not None:
                _refuse_curly_quotes(text)
                variables |= names.environment({binding.key: binding.value}, secret=True)
        except BadInput as error:
            raise BadInput(f"line {line} of {path}: {error.message}", error.hint) from None
    if not variables:
        raise BadInput(f"{path} sets no variable", "expected lines like NAME=VALUE")
    return names.environment(variables, secret=secret)


def _refuse_curly_quotes(line: str) -> None:
    if re.match("[^=]*=\\s*[\u2018\u201c]", line):
        raise BadInput("its value starts with a curly quote", "use straight quotes")


def _ask_for(name: str) -> str:
    if sys.stdin.isatty():
        value = getpass.getpass(f"{name} (one line): ")
        if value.startswith("-----BEGIN") and "-----END" not in value:
            raise BadInput("the prompt takes one line", f"use `secrets set {name} < FILE`")
    else:
        value = read_text(_STDIN, names.MAX_ENVIRONMENT_BYTES).removesuffix("\n")
    if not value:
        raise BadInput("no value came on standard input", "for an empty one, write NAME=")
    return value
