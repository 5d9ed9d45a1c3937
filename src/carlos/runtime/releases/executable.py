"""Refuses a file that this machine could not start, while its owner is still watching."""

import os
import shutil
from pathlib import Path

from carlos.model.errors import BadInput

_KERNEL_READS = 256
_EXPECTED = "expected a Linux binary, or a script whose first line is like #!/usr/bin/env python3"


def check_startable(head: bytes) -> None:
    """Raise BadInput unless a file with these first bytes can be run."""
    head = head[:_KERNEL_READS]
    if head.startswith(b"\x7fELF"):
        return
    if head.startswith(b"\xef\xbb\xbf#!"):
        raise BadInput("the release has a byte-order mark before its #!", "save it without one")
    if not head.startswith(b"#!"):
        raise BadInput("the release has no #! line and is not a binary", _EXPECTED)

    line = os.fsdecode(head.partition(b"\n")[0])
    if "\r" in line:
        raise BadInput(f"the #! line {line!r} ends in a carriage return", "save it with LF endings")
    if len(line) >= _KERNEL_READS:
        raise BadInput("the #! line is too long", "Linux reads 255 bytes of it")
    if not line[2:].strip():
        raise BadInput("the #! line names no interpreter", _EXPECTED)
    interpreter, *argument = line[2:].strip().split(maxsplit=1)
    _require_program(line, interpreter, found=interpreter.startswith("/"))
    if Path(interpreter).name == "env" and not (argument and argument[0].startswith("-")):
        # Linux hands `env` the rest of the line as one name.
        _require_program(line, "".join(argument))


def _require_program(line: str, program: str, *, found: bool = True) -> None:
    if not (found and "\0" not in program and shutil.which(program)):
        raise BadInput(
            f"the #! line {line!r} names {program!r}, which the box cannot run",
            "expected the full path of an interpreter on the box, or /usr/bin/env NAME",
        )
