"""Asks a program on this machine about itself. The call blocks."""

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
