"""Finding a launch's processes."""

import asyncio
import os
import signal
import subprocess

import pytest

from carlos.base.process import tree
from carlos.base.sandbox.processes import FIRST_OF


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
    monkeypatch.setattr(tree, "_PIDS_APART", 1000)  # other tests start processes too
    while (first := start(**{FIRST_OF: "marker"})).pid > (leader := start()).pid:
        first.kill()  # the ids have wrapped round
    member, stranger = start(), start()
    (tmp_path / "cgroup.procs").write_text(f"{member.pid}\n")
    launch = tree.ProcessTree("marker", cgroups=[str(tmp_path)], has_namespace=True)
    launch = launch.led_by(leader.pid, tree.read_stat(leader.pid).started)
    asyncio.run(launch.end(60))
    assert (leader.wait(), member.wait(), first.poll()) == (-signal.SIGTERM, -signal.SIGTERM, None)
    assert asyncio.run(launch.end_namespace()) == [first.pid]
    assert (first.wait(), stranger.poll()) == (-signal.SIGKILL, None)
