"""Asks the programs on this machine about themselves. Every call blocks."""

import re
import subprocess

from carlos.core.errors import CarlosError

_PATIENCE = 10


def output_of(program: str, *arguments: str) -> str:
    try:
        return subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_PATIENCE,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise CarlosError(f"cannot run {program}: {error}") from None


def version_in(text: str) -> tuple[int, ...]:
    """The first number with dots in it. Empty if there is none."""
    found = re.search(r"\d+(\.\d+)+", text)
    return tuple(map(int, found[0].split("."))) if found else ()
