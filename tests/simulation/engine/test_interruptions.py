"""A box dies before each step of a park or a restore in turn, and the next box carries on.

A step is any change to the file system, or a commit to the catalog.
"""

import os
import shutil
import sys
import traceback
from itertools import count

import pytest

from carlos.control.operations.data import dismiss_notices
from tests.support import data
from tests.support.keeping import Kept
from tests.support.world import World

CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.utime", "os.symlink", "commit"}
KILLED = 9


def die_at_step(number, world):
    steps, commit = count(1), world.box.catalog.commit

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in CHANGES) and next(steps) == number:
            os._exit(KILLED)

    async def audited_commit(**operations):
        sys.audit("commit")
        return await commit(**operations)

    world.box.catalog.commit = audited_commit
    sys.addaudithook(hook)


def park(kept, arm):
    kept.write("c")
    data.leave_in_wal(kept.db, "d")
    arm()
    kept.sleep()


def restore(kept, arm):
    kept.write("c")
    arm()
    kept.restore(1)


def wake_from_the_store(kept, arm):
    data.wreck(kept.db)
    arm()
    kept.read()


def after_park(kept):
    assert (kept.read(), kept.notices) == (list("abcd"), [])


def after_restore(kept):
    if kept.read() == ["a"]:
        (undo,) = (one.id for one in kept.snapshots if one.occasion == "before-restore")
        kept.restore(undo)
    assert (kept.read(), kept.notices) == (list("abc"), [])


def after_wake_from_the_store(kept):
    assert kept.read() == ["a", "b"]
    assert len(kept.notices) == len(list(kept.paths.set_aside.glob("*/app.db"))) == 1


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("act", "check"),
    [
        (park, after_park),
        (restore, after_restore),
        (wake_from_the_store, after_wake_from_the_store),
    ],
)
def test_recovery_finishes_from_every_step(tmp_path, act, check):
    world = World(tmp_path / "before", "60s")
    world.release()
    kept = Kept(world)
    kept.park("a")
    kept.park("b")
    world.close()

    for step in count(1):
        directory = shutil.copytree(tmp_path / "before", tmp_path / "box")
        if (child := os.fork()) == 0:
            act_until_killed(directory, act, step)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, KILLED)

        world = World(directory, "60s")
        try:
            kept = Kept(world)
            check(kept)
            expected = kept.read()
            kept.sleep()
            assert kept.verify(everything=True).problems == []
            shutil.rmtree(kept.paths.root)
            assert kept.read() == expected
        finally:
            print("killed before step", step)
            world.close()
        shutil.rmtree(directory)
        if status == 0:
            break
    assert step > 20


def act_until_killed(directory, act, step):
    try:
        world = World(directory, "60s")
        kept = Kept(world)
        world.advance(5)
        kept.do(dismiss_notices)  # the copy of the directory counts as a change
        act(kept, lambda: die_at_step(step, world))
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)
