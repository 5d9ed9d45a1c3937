"""The patterns of an ignore file, with the meaning that git gives them."""

import os
import re
from codecs import BOM_UTF8
from dataclasses import dataclass
from pathlib import Path

from carlos.base.texts import read_text
from carlos.model.errors import BadInput

_CLASSES = {
    b"alnum": rb"0-9A-Za-z",
    b"alpha": rb"A-Za-z",
    b"blank": rb" \t",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": rb"0-9",
    b"graph": rb"!-~",
    b"lower": rb"a-z",
    b"print": rb" -~",
    b"punct": rb"!-/:-@\[-`{-~",
    b"space": rb" \t\n\r",
    b"upper": rb"A-Z",
    b"xdigit": rb"0-9A-Fa-f",
}
_MEMBER = rb"\[:([^]]*):\]|(\\.|[^\\])(?:-(\\.|[^]\\]))?"
# Before Python 3.11.5, *+ after a group can match too much. (?>...*) means the same.
_PART = re.compile(
    rb"(?P<folders>(?<![^/])\*\*+/)|(?P<rest>(?<![^/])\*\*+(?=\\/|\Z))|(?P<star>\*+)|(?P<one>\?)"
    rb"|\[(?P<negated>[!^]?+)(?P<members>(?>%b)(?>(?:(?!\])(?>%b))*))\]"
    rb"|(?P<literal>\\.|[^\\[])|(?P<unfinished>.)" % (_MEMBER, _MEMBER),
    re.DOTALL,
)
_NOTHING = b"(?!)"  # what a malformed pattern matches
_WILDCARDS = {
    "folders": b"(?:.*/)?",
    "rest": b".*",
    "star": b"[^/]*",
    "one": b"[^/]",
    "unfinished": _NOTHING,
}


@dataclass(frozen=True)
class Pattern:
    excludes: bool  # False for a line that starts with !
    only_directories: bool
    paths: re.Pattern[bytes]
    start: bytes  # what it spells out before any wildcard, as a whole path


Patterns = tuple[Pattern, ...]  # the last one that matches decides


def as_git_spells(path: Path | bytes) -> bytes:
    """A path as bytes, with forward slashes on Windows too."""
    return os.fsencode(path).replace(os.sep.encode(), b"/")


def read_patterns(file: Path) -> Patterns:
    if not file.is_file():
        return ()
    content = file.read_bytes().removeprefix(BOM_UTF8)
    # Git would find no pattern in such a file, and all that it lists would be uploaded.
    if b"\0" in content or (b"\r" in content.strip() and b"\n" not in content):
        raise BadInput(f"{str(file)!r} is not UTF-8 text with LF or CRLF lines", "save it so")
    if file.name == ".carlosignore":
        read_text(file)  # refuses another encoding, in which a name like café would match nothing
    return parse_patterns(content, file.parent)


def parse_patterns(content: bytes, directory: Path) -> Patterns:
    base = as_git_spells(directory).rstrip(b"/") + b"/"
    lines = (line.removesuffix(b"\r") for line in content.split(b"\n") if line[:1] != b"#")
    trimmed = (re.sub(rb"(\\.)| +\Z", rb"\1", line) for line in lines)
    return tuple(_pattern(line, base) for line in trimmed if line)


def excludes(patterns: Patterns, path: bytes, is_directory: bool) -> bool | None:
    """Whether the patterns leave this path out. None if none of them matches it."""
    for pattern in reversed(patterns):
        if (is_directory or not pattern.only_directories) and pattern.paths.fullmatch(path):
            return pattern.excludes
    return None


def lets_through_below(patterns: Patterns, directory: bytes) -> bool:
    """Whether a ! line names this directory on the way to something in it."""
    return any(not each.excludes and each.start.startswith(directory + b"/") for each in patterns)


def _pattern(line: bytes, base: bytes) -> Pattern:
    glob = line.removeprefix(b"!").removesuffix(b"/")
    glob = glob.removeprefix(b"/") if b"/" in glob else b"**/" + glob
    paths = re.escape(base) + b"".join(map(_translate, _PART.finditer(glob)))
    start = base + re.split(rb"[*?[\\]", glob)[0]
    return Pattern(line[:1] != b"!", line[-1:] == b"/", re.compile(paths, re.DOTALL), start)


def _translate(part: re.Match[bytes]) -> bytes:
    if part["literal"]:
        return re.escape(part["literal"][-1:])
    if not part["members"]:
        return _WILDCARDS[str(part.lastgroup)]
    members = b""
    for member in re.finditer(_MEMBER, part["members"], re.DOTALL):
        name, first, last = member.groups()
        if first:
            members += rb"\x%02x-\x%02x" % (first[-1], max(first[-1], (last or first)[-1]))
        elif name in _CLASSES:
            members += _CLASSES[name]
        else:
            return _NOTHING
    return b"(?!/)[%b%b]" % (b"^" if part["negated"] else b"", members)
