"""The box that the upgrade tests start as the released one runs none of today's code."""

import subprocess
import sys
from pathlib import Path

from tests.support.released import released_command, released_source
from tests.support.waiting import descendants


def imported_from(pid):
    """Where a process that was started with `-m` finds carlos, given its environment."""
    variables = Path(f"/proc/{pid}/environ").read_text().split("\0")[:-1]
    found = subprocess.check_output(
        [sys.executable, "-Pc", "import carlos; print(carlos.__path__[0])"],
        env=dict(variable.split("=", 1) for variable in variables),
        text=True,
    )
    return Path(found.strip()).parent


def test_the_box_its_helpers_and_its_spawner_are_the_released_ones(start_box):
    box = start_box(command=released_command())
    box.deploy()

    def running(module):
        for pid in sorted(descendants(box.process.pid)):
            arguments = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1]
            if module in " ".join(arguments):
                return pid, arguments
        raise AssertionError(f"no process runs {module}")

    assert imported_from(box.process.pid) == released_source()
    assert imported_from(running("carlos.system.forker")[0]) == released_source()
    _, (_, flags, _, path) = running("carlos.sandbox.spawner")
    assert (flags, Path(path)) == ("-ISc", released_source())
    assert str(released_source()) not in str(box.get("/env").json())
