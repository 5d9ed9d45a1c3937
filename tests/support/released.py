"""The released version of carlos, taken from this repository's history.

    box = start_box(command=released_command())
    box = fleet.start("a", command=released_command())

It runs on today's interpreter and dependencies, so it needs no network. A package that only the
released version imports must therefore stay in the `dev` group.
"""

import atexit
import compileall
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

RELEASED = "8fcebe676749c12a1776c504bc7c949a7445112a"


@cache
def released_source():
    """The released version's `src` directory, unpacked once for each test process."""
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    archive = subprocess.run(
        ["git", "archive", RELEASED, "src"], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this clone lacks the released commit {RELEASED[:7]}; fetch its whole history")
    directory = Path(tempfile.mkdtemp(prefix="carlos-released-"))
    atexit.register(shutil.rmtree, directory)
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    compileall.compile_dir(directory, quiet=1)
    return directory / "src"


def released_command():
    """The released `carlos` command. Its helper processes inherit the path, and so the version."""
    return ["env", f"PYTHONPATH={released_source()}", sys.executable, "-Pm", "carlos"]
