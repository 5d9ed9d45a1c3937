"""Starts an app as usual, and notes what a template would have to import.

Each line of the notes is a module, a `!module` of the app's own, or a `$VARIABLE` that was set.
"""

import os
import sys
from contextlib import suppress
from importlib.machinery import PathFinder

from .running import run

NOTES = "seen"  # beside the instance's socket


class _Noting:
    def __init__(self, path: str) -> None:
        self._path = path
        self._release = f"{os.getcwd()}/"
        self._variables = dict(os.environ)

    def find_spec(self, name: str, *_: object) -> None:
        changed = {key for key, _ in os.environ.items() ^ self._variables.items()}
        if changed:
            self._variables = dict(os.environ)
        line = f"!{name}\n" if self._is_own(name) else f"{name}\n"
        with suppress(OSError), open(self._path, "a") as notes:  # a worker may close descriptors
            notes.writelines([*(f"${key}\n" for key in changed), line])

    def _is_own(self, name: str) -> bool:
        """Whether a module is the app's own. Only a running app knows what is on its path."""
        if "." in name or (spec := PathFinder.find_spec(name)) is None:
            return False
        places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
        return any(os.path.abspath(place).startswith(self._release) for place in places)


def main(line: str) -> None:
    sys.meta_path.insert(0, _Noting(f"{os.environ['CARLOS_SOCKET']}.{NOTES}"))
    run(line)
