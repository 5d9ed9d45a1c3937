"""A box that stops saves what it can, and knows what it could not."""

import shutil

import pytest

from carlos.operations import data as operations
from carlos.snapshots.series import MANIFEST
from tests.support import data
from tests.support.keeping import Kept, store_down


@pytest.mark.parametrize(("capture_takes", "is_saved"), [(10, True), (100, False)])
def test_a_stop_saves_what_the_last_box_left_or_knows_it_unsaved(kept, capture_takes, is_saved):
    world = kept.world
    world.helpers.takes = {"capture": 100}
    kept.write("a")
    world.stop()
    world.helpers.takes = {"capture": capture_takes}
    world.start("60s")
    world.stop()
    assert bool(kept.chunks) == is_saved
    assert world.box.storage.unsaved() == ([] if is_saved else [kept.instance.record.id])


def test_a_slow_park_at_a_stop_leaves_only_its_own_instance_unsaved(kept):
    world = kept.world
    neighbours = [Kept(world, f"{number}.localhost") for number in range(3)]
    slow, dropped, *_ = sorted([kept, *neighbours], key=lambda one: one.instance.record.id)
    dropped.park("a")
    world.run(world.box.storage.holding(dropped.instance.record).update(dropped=True))
    shutil.rmtree(dropped.paths.root)
    world.helpers.takes = {"capture": 100}
    slow.write("a")
    world.stop()
    world.start("60s")
    world.stop()
    assert world.box.storage.unsaved() == [slow.instance.record.id]


def test_a_snapshot_that_the_last_box_left_waiting_is_unsaved_until_it_is_uploaded(kept):
    world = kept.world
    world.helpers.takes = {"upload": 1000}
    kept.park("a")
    world.stop()
    world.helpers.takes = {"sizes_if_saved": 1000}
    world.start("60s")
    kept.read()
    kept.sleep()
    world.stop()
    assert world.box.storage.unsaved() == [kept.instance.record.id]


def test_a_stop_just_after_a_restore_leaves_nothing_unsaved(kept):
    kept.park("a")
    kept.write("b")
    kept.world.helpers.takes = {"examine": 1, "capture": 1}
    kept.restore(1)
    kept.world.stop()
    assert kept.world.box.storage.unsaved() == []


def test_a_stop_saves_a_sleeper_whose_restored_data_has_no_snapshot_yet(kept):
    world = kept.world
    kept.park("a")
    kept.park("b")
    world.helpers.takes = {"verify": 10}
    settings = operations.RestoreSettings(snapshot=1)
    restore = world.spawn(operations.restore_snapshot(world.box, world.caller, kept.host, settings))
    world.advance(5)
    assert data.read(kept.db) == ["a"]
    restore.cancel()
    world.stop()
    shutil.rmtree(kept.paths.root)
    world.helpers.takes = {}
    world.start("60s")
    assert kept.read() == ["a"]


def test_a_snapshot_that_must_be_taken_again_is_unsaved_until_it_is(kept):
    world = kept.world
    world.visit()
    (kept.paths.data / "photo").write_text("old")
    kept.park("a")
    world.helpers.takes = {"upload": 20}
    kept.park("b")
    for chunk in kept.chunks:
        chunk.unlink()
    world.helpers.takes = {"capture": 1000}
    world.advance(30)
    world.stop()
    assert world.box.storage.unsaved() == [kept.instance.record.id]


def test_an_outbox_that_cannot_be_read_counts_as_unsaved(kept):
    kept.park("a")
    kept.world.stop()
    shutil.rmtree(kept.paths.outbox, ignore_errors=True)
    kept.paths.outbox.touch()
    assert kept.world.box.storage.unsaved() == [kept.instance.record.id]


def test_at_a_stop_an_owed_park_does_not_wait_behind_a_slow_one(kept):
    world, slow = kept.world, Kept(kept.world, "slow.localhost")
    kept.park("a")
    kept.write("b")
    world.helpers.takes = {"examine": 1, "capture": 1}
    kept.restore(1)
    slow.write("a")
    world.helpers.takes = {"capture": 100}
    world.stop()
    assert world.box.storage.unsaved() == [slow.instance.record.id]


def test_one_failed_upload_at_a_stop_does_not_end_the_others(kept):
    world = kept.world
    sleepers = [kept, Kept(world, "other.localhost")]
    with store_down(world):
        for sleeper in sleepers:
            sleeper.park(sleeper.host)
    (chunk,) = (path for path in kept.paths.outbox.glob("*/*") if path.name != MANIFEST)
    data.flip_bit(chunk, 20)
    world.stop()
    assert (len(kept.chunks), len(sleepers[1].chunks), world.box.storage.unsaved()) == (1, 1, [])


def test_a_wake_that_a_stop_cuts_short_does_not_hide_what_the_last_box_left(kept):
    world = kept.world
    world.helpers.takes = {"capture": 100}
    kept.write("a")
    world.stop()
    world.helpers.takes = {"examine": 5}
    world.start("60s")
    world.advance(1)
    visit = world.spawn(world.box.activator.visit(kept.host, b"/", b"tests", b"GET"))
    world.advance(1)
    visit.cancel()
    world.stop()
    assert (bool(kept.chunks), world.box.storage.unsaved()) == (True, [])
