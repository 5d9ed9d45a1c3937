"""The paths that an app has asked not to be woken for."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from fnmatch import translate
from functools import lru_cache
from urllib.parse import unquote

from carlos.model.errors import BadInput

MAX_GLOBS = 100


class Screened(Enum):
    BLOCKED = auto()
    PASSIVE = auto()


class Answered(Exception):
    """Raised to have the edge answer a request itself, without the app."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


@dataclass(frozen=True)
class Screen:
    blocked: re.Pattern[str]
    passive: re.Pattern[str]

    def judge(self, method: bytes, target: bytes) -> Screened | None:
        path = re.sub("//+", "/", unquote(target.partition(b"?")[0]))
        if self.blocked.match(path):
            return Screened.BLOCKED
        return (
            Screened.PASSIVE if method in (b"GET", b"HEAD") and self.passive.match(path) else None
        )


@lru_cache(maxsize=1024)
def screen_for(blocked: tuple[str, ...], passive: tuple[str, ...]) -> Screen | None:
    return Screen(_any_of(blocked), _any_of(passive)) if blocked or passive else None


def path_globs(globs: list[str]) -> list[str]:
    """Check a list of path patterns. Empty ones are dropped, so that '' clears the list."""
    chosen = [glob for glob in dict.fromkeys(globs) if glob]
    for glob in chosen:
        if not (re.fullmatch(r"[/*].{0,199}", glob) and glob.isprintable()):
            raise BadInput(
                f"bad path pattern {glob[:80]!r}",
                "expected up to 200 characters that start with / or *, like /wp-* or *.php",
            )
    if len(chosen) > MAX_GLOBS:
        raise BadInput("too many path patterns", f"expected at most {MAX_GLOBS}")
    return chosen


def _any_of(globs: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, globs)) or "(?!)")
