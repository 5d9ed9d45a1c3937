"""An ordinary start that notes each module imported, and each variable that the app itself sets."""

import os
import sys
from contextlib import suppress

from .running import run

NOTES = "seen"  # beside the instance's socket


class _Noting:
    def __init__(self, path: str) -> None:
        self._path = path
        self._variables = dict(os.environ)

    def find_spec(self, name: str, *_: object) -> None:
        changed = {key for key, _ in os.environ.items() ^ self._variables.items()}
        if changed:
            self._variables = dict(os.environ)
        with suppress(OSError), open(self._path, "a") as notes:  # a worker may close descriptors
            notes.writelines([*(f"${key}\n" for key in changed), f"{name}\n"])


def main(line: str) -> None:
    sys.meta_path.insert(0, _Noting(f"{os.environ['CARLOS_SOCKET']}.{NOTES}"))
    run(line)
