"""`--at`, against a real box."""

import re
import time

from carlos.model.times import format_time, parse_time
from tests.support import data
from tests.support.box import refusal


def note(box, value):
    """Write a row, and return a time at which the store had it."""
    box.sql(f"INSERT INTO notes VALUES ('{value}')")
    return format_time(time.time(), milliseconds=True)


def test_any_moment_is_pulled_restored_and_undone(start_box, tmp_path):
    box = start_box()
    box.deploy()
    box.call("PATCH", "/apps/app", json={"confirm_writes": True})
    box.sql("CREATE TABLE notes (value)")
    first, second, _ = (note(box, value) for value in "ABC")

    used = re.search(r"as of (\S+)", box.cli("db", "pull", "--at", first, "one.db"))[1]
    assert (data.read(tmp_path / "one.db"), used <= first) == (["A"], True)
    said = box.cli("db", "restore", "--at", used)
    assert f"now has its data of {used}" in said
    assert box.sql("SELECT value FROM notes") == [["A"]]
    box.cli(*said.partition("to undo: carlos ")[2].split())
    assert box.sql("SELECT value FROM notes") == [["A"], ["B"], ["C"]]

    refused = {
        "the history begins at 20": ["restore", "--at", "1h"],
        "in the future": ["pull", "no.db", "--at", "2999-01-01T00:00:00Z"],
        "together": ["restore", "--at", "1s", "--snapshot", "1"],
        "bad time": ["pull", "no.db", "--at", "noon"],
    }
    for cause, arguments in refused.items():
        assert cause in refusal(box.try_cli("db", *arguments))

    box.call("DELETE", "/apps/app/instances/app.localhost")
    box.cli("db", "pull", "--host", "app.localhost", "--at", second, "two.db")
    assert data.read(tmp_path / "two.db") == ["A", "B"]

    for entry in box.data.glob("store/instances/*/log/000001_*/*"):
        if int(entry.name.split("_")[1]) > parse_time(first) * 1000:
            data.flip_bit(entry, 20)
    said = box.cli("db", "pull", "--host", "app.localhost", "--at", second, "three.db")
    assert (data.read(tmp_path / "three.db"), "is damaged" in said) == (["A"], True)
