"""A box that does not own an instance restores its past and copies it."""

import time

from carlos.model.times import format_time
from tests.support import data

HOST, COPY = "app.localhost", "copy.localhost"


def test_another_box_pulls_copies_and_restores_a_moment(fleet):
    a = fleet.start("a")
    a.deploy()
    b = fleet.start("b")
    b.sql("CREATE TABLE notes AS SELECT 'A' AS value")
    then = format_time(time.time(), milliseconds=True)
    b.sql("INSERT INTO notes VALUES ('B')")

    assert "as of 20" in b.cli("db", "pull", "--at", then, "then.db")
    assert data.read(b.directory / "then.db") == ["A"]
    b.cli("instances", "create", "--host", COPY, "--from", HOST, "--at", then)
    assert (fleet.owner(HOST), fleet.owner(COPY)) == (a, b)
    assert a.sql("SELECT value FROM notes", COPY) == [["A"]]
    a.call("PUT", "/apps/app/instances/now.localhost", json={"from": HOST})
    assert a.sql("SELECT value FROM notes", "now.localhost") == [["A"], ["B"]]
    b.cli("db", "restore", "--host", HOST, "--at", then)
    assert (b.sql("SELECT value FROM notes"), b.instance(COPY)["notices"]) == ([["A"]], [])
