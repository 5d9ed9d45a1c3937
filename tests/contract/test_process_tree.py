"""Finding a launch's processes."""

import asyncio
import os
import signal
import subprocess

import pytest

from carlos.base.process import tree
from carlos.base.sandbox.processes import FIRST_OF
from carlos.base.sandbox.template import MARKER_VARIABLE


@pytest.fixture
def start():
    started = []

    def start(**environment):
        started.append(subprocess.Popen(["sleep", "600"], env=os.environ | environment))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_a_launch_with_a_cgroup_is_ended_without_a_search(start, tmp_path, monkeypatch):
    """Otherwise stopping a thousand would take a thousand searches of all their processes."""

    def all_processes():
        pytest.fail("it searched")
        yield

    monkeypatch.setattr(tree, "all_processes", all_processes)
    first, leader = start(**{FIRST_OF: "marker"}), start()
    member, stranger = start(), start()
    (tmp_path / "cgroup.procs").write_text(f"{member.pid}\n")
    launch = tree.ProcessTree(
        "marker", cgroups=[str(tmp_path)], has_namespace=True, is_confined=True
    )
    launch = launch.led_by(leader.pid, tree.read_stat(leader.pid).started, first.pid)
    asyncio.run(launch.end(60))
    assert (leader.wait(), member.wait(), first.poll()) == (-signal.SIGTERM, -signal.SIGTERM, None)
    assert asyncio.run(launch.end_namespace()) == [first.pid]
    assert (first.wait(), stranger.poll()) == (-signal.SIGKILL, None)


def test_a_launch_that_can_leave_its_cgroup_is_searched_for(start, tmp_path):
    leader, left = start(), start(**{MARKER_VARIABLE: tmp_path.name})
    (tmp_path / "cgroup.procs").write_text(f"{leader.pid}\n")
    launch = tree.ProcessTree(tmp_path.name, cgroups=[str(tmp_path)])
    launch = launch.led_by(leader.pid, tree.read_stat(leader.pid).started)
    assert {*launch.pids()} == {leader.pid, left.pid}


def test_the_child_of_one_that_exits_as_it_is_listed_is_found(start, tmp_path, monkeypatch):
    leader, parent, child = start(), start(), start()
    launch = tree.ProcessTree("marker", cgroups=[str(tmp_path)], is_confined=True)
    launch = launch.led_by(leader.pid, tree.read_stat(leader.pid).started)
    for process in (leader, parent):
        process.kill()
        process.wait()
    listings = iter([{parent.pid}, {child.pid}])
    monkeypatch.setattr(tree.ProcessTree, "_in_cgroups", lambda _: next(listings))
    assert launch.pids() == [child.pid]
