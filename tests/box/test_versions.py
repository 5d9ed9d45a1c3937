"""What depends on the build of Python. `make test-newest` runs these on the newest too."""

import sys

from tests.support import data

AS_CONDA_FORGE = """
import os, signal
for name in ("pidfd_open", "memfd_create", "pidfd_send_signal"):
    vars(os).pop(name, None), vars(signal).pop(name, None)
from carlos.cli.main import main
main()
"""


def test_a_python_without_the_newer_system_calls_runs_and_saves_an_app(start_box, tmp_path):
    box = start_box(command=[sys.executable, "-c", AS_CONDA_FORGE])
    box.deploy()
    box.sql("CREATE TABLE notes AS SELECT 'a' AS value")
    assert box.cli("run", "-i", "--", "cat", input="given") == "given"
    box.cli("db", "backup")
    box.sql("DELETE FROM notes")
    box.cli("db", "restore", "--snapshot", box.json("db", "snapshots")[0]["id"])
    box.cli("db", "pull", tmp_path / "pulled.db")
    assert data.read(tmp_path / "pulled.db") == ["a"]
    assert box.stop() == 0
