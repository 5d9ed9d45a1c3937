"""The box's own small programs."""

import sys
from pathlib import Path

from carlos.base import sandbox


def command_for(module: str) -> list[str | Path]:
    """The command that runs a module of `sandbox` in a bare interpreter."""
    imported = f"import {sandbox.__name__}.{module} as m"
    code = f"import sys; sys.path.append(sys.argv[1]); {imported}; m.main()"
    return [sys.executable, "-ISc", code, Path(sandbox.__file__).parents[3]]
