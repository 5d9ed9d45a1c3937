"""Parses TOML that a person wrote, and finds the line of a key, which tomllib does not keep."""

import re
import tomllib
import unicodedata
from typing import Any

from carlos.model.errors import BadInput

Keys = tuple[str, ...]

_KEY = r"""(?:"[^"]*"|'[^']*'|[\w-]+)"""
_STATEMENT = re.compile(rf"\s*(\[*)\s*({_KEY}(?:\s*\.\s*{_KEY})*)\s*([=\]])")
_CAUSES = {
    "[\u2018\u2019\u201c\u201d\u201e\xab\xbb]": 'it has curly quotes; type plain ones like "',
    r"\\": r"a backslash in double quotes starts an escape; write / in a path, or else \\",
    r"^\s*(//|;)": "a comment starts with #",
    r"=\s*(?i:true|false|yes|no|on|off)\s*(#|$)": "write true or false, in lower case and once",
    r"""^[^=\[]*$|^[^="']*:""": 'expected a line like key = "value"',
    r"^\s*/": 'put a key like "/static" in quotes',
    r"""=[\s\[]*[^\s"'\[{]""": "put text in quotes",
}


def parse_toml(text: str, name: str) -> dict[str, Any]:
    """Parse a file. A number with a point stays text, so that 3.10 does not become 3.1."""
    try:
        return tomllib.loads(text, parse_float=str)
    except (ValueError, RecursionError) as error:
        problem, _, place = str(error).partition(" (at ")
    lines = text.rstrip("\n").split("\n")
    found = re.match(r"line (\d+)", place)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    raise BadInput(
        f"line {number} of {name} is not TOML: {problem[:1].lower()}{problem[1:200]}",
        "a key may appear only once"
        if problem.startswith(("Cannot", "Duplicate"))
        else _cause(lines[number - 1]),
    )


def _cause(line: str) -> str:
    for char in line:
        if not (char.isprintable() or char == "\t"):
            return f"it holds an unseen {unicodedata.name(char, repr(char)).lower()}; remove that"
    return next((cause for sign, cause in _CAUSES.items() if re.search(sign, line[:1000])), "")


def line_of(text: str, keys: Keys) -> int:
    """The line that sets a key or, failing that, the nearest table around it."""
    lines: dict[Keys, int] = {(): 1}
    table: Keys = ()
    for number, line in enumerate(text.split("\n"), 1):
        if (match := _STATEMENT.match(line[:1000])) and bool(match[1]) == (match[3] == "]"):
            named = tuple(key.strip("\"'") for key in re.findall(_KEY, match[2]))
            table, path = (named, named) if match[1] else (table, table + named)
            for depth in range(min(len(path), len(keys))):
                lines.setdefault(path[: depth + 1], number)
    return next(lines[keys[:depth]] for depth in range(len(keys), -1, -1) if keys[:depth] in lines)
