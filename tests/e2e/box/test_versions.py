"""What depends on versions of other programs. `make test-newest` runs these on the newest too."""

import json
import os
import sqlite3
import sys

from tests.support import data
from tests.support.box import run_cli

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


def by_name(printed):
    return {check["name"]: (check["status"], check["detail"]) for check in json.loads(printed)}


def test_the_doctor_takes_a_snapshot_and_checks_versions(start_box, tmp_path):
    (programs := tmp_path / "bin").mkdir()
    for name, version in (("caddy", "v2.4.6 h1:x"), ("node", "v22.1.0")):
        (programs / name).write_text(f"#!/bin/sh\necho {version}")
        (programs / name).chmod(0o755)
    box = start_box(env={"PATH": f"{programs}:{os.defpath}"})
    found = by_name(box.cli("doctor", "--json"))
    assert found["snapshot"][0] == found["bash"][0] == found["python"][0] == "ok"
    assert found["sqlite"] == ("ok", f"version {sqlite3.sqlite_version}")
    assert found["node"] == ("ok", "version 22.1.0")
    assert found["caddy"] == ("warning", "version 2.4.6 is too old; install 2.6 or newer")


def test_the_doctor_fails_where_a_database_in_use_cannot_be_copied(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import functools, sqlite3\n"
        "class Broken(sqlite3.Connection):\n"
        "    def backup(self, *_, **__): raise ImportError('no copy today')\n"
        "sqlite3.connect = functools.partial(sqlite3.connect, factory=Broken)"
    )
    env = {"CARLOS_DATA": str(tmp_path / "data"), "PYTHONPATH": str(tmp_path)}
    examined = run_cli("doctor", "--json", env=env)
    status, detail = by_name(examined.stdout)["snapshot"]
    assert (examined.returncode, status, "no copy today" in detail) == (1, "failed", True)
