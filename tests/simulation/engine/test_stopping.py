"""A box that stops saves what it can, and knows what it could not."""

import asyncio
import functools
import shutil

import pytest

from carlos.base import progress
from carlos.base.tasks import finishing, in_thread
from carlos.control.operations import data as operations
from carlos.model.instance.messages import Evict, Save
from carlos.storage import saving
from carlos.storage.snapshots.series import MANIFEST
from tests.support import data
from tests.support.keeping import Kept, empty_the_store_under_a_photo, store_down


def slow_down(monkeypatch, module, step, seconds):
    """One of the module's steps on the disk returns so many virtual seconds after it is done."""

    async def slowly(work, *arguments):
        outcome = await in_thread(work, *arguments)
        if work.__name__ == step:
            await finishing(asyncio.sleep(seconds))
        return outcome

    monkeypatch.setattr(module, "in_thread", slowly)


@pytest.mark.parametrize(("capture_takes", "is_saved"), [(10, True), (100, False)])
def test_a_stop_saves_what_the_last_box_left_or_knows_it_unsaved(kept, capture_takes, is_saved):
    world = kept.world
    world.jobs.takes = {"capture": 100}
    kept.write("a")
    world.stop()
    world.jobs.takes = {"capture": capture_takes}
    world.start("60s")
    world.stop()
    assert bool(kept.chunks) == is_saved
    assert world.unsaved == ([] if is_saved else [kept.record.id])


def test_a_slow_park_at_a_stop_leaves_only_its_own_instance_unsaved(kept):
    world = kept.world
    neighbours = [Kept(world, f"{number}.localhost") for number in range(3)]
    slow, dropped, *_ = sorted([kept, *neighbours], key=lambda one: one.record.id)
    dropped.park("a")
    world.run(dropped.instance.ask(Evict(dropped.instance.data.stored)))
    shutil.rmtree(dropped.paths.root)
    world.jobs.takes = {"capture": 100}
    slow.write("a")
    world.stop()
    world.start("60s")
    world.stop()
    assert world.unsaved == [slow.record.id]


def test_a_snapshot_that_the_last_box_left_waiting_is_unsaved_until_it_is_uploaded(kept):
    world = kept.world
    world.jobs.takes = {"upload": 1000}
    kept.park("a")
    world.stop()
    world.jobs.takes = {"sizes_if_saved": 1000, "upload": 1000}
    world.start("60s")
    kept.read()
    kept.sleep()
    world.stop()
    assert world.unsaved == [kept.record.id]


def test_a_stop_just_after_a_restore_leaves_nothing_unsaved(kept):
    kept.park("a")
    kept.write("b")
    kept.world.jobs.takes = {"examine": 1, "capture": 1}
    kept.restore(1)
    kept.world.stop()
    assert kept.world.unsaved == []


def test_a_stop_saves_a_sleeper_whose_restored_data_has_no_snapshot_yet(kept):
    world = kept.world
    kept.park("a")
    kept.park("b")
    world.jobs.takes = {"verify": 10}
    settings = operations.RestoreSettings(snapshot=1)
    restore = world.spawn(operations.restore_snapshot(world.box, world.caller, kept.host, settings))
    world.advance(5)
    assert data.read(kept.db) == ["a"]
    restore.cancel()
    world.stop()
    shutil.rmtree(kept.paths.root)
    world.jobs.takes = {}
    world.start("60s")
    assert kept.read() == ["a"]


@pytest.mark.parametrize(
    ("upload_takes", "park_lingers"), [(20, 0), (10, 20)], ids=["after its park", "during its park"]
)
def test_a_snapshot_that_must_be_taken_again_is_unsaved_until_it_is(
    kept, monkeypatch, upload_takes, park_lingers
):
    world = kept.world
    empty_the_store_under_a_photo(kept)
    slow_down(monkeypatch, saving, "_publish", park_lingers)
    world.jobs.takes = {"upload": upload_takes}
    kept.park("b")
    world.jobs.takes = {"capture": 1000}
    world.advance(30)
    world.stop()
    assert world.unsaved == [kept.record.id]


def test_an_outbox_that_cannot_be_read_counts_as_unsaved(kept):
    kept.park("a")
    kept.world.stop()
    shutil.rmtree(kept.paths.outbox, ignore_errors=True)
    kept.paths.outbox.touch()
    kept.world.start("60s")
    kept.world.stop()
    assert kept.world.unsaved == [kept.record.id]


def test_at_a_stop_an_owed_park_does_not_wait_behind_a_slow_one(kept):
    world, slow = kept.world, Kept(kept.world, "slow.localhost")
    kept.park("a")
    kept.write("b")
    world.jobs.takes = {"examine": 1, "capture": 1}
    kept.restore(1)
    slow.write("a")
    world.jobs.takes = {"capture": 100}
    world.stop()
    assert world.unsaved == [slow.record.id]


def test_one_failed_upload_at_a_stop_does_not_end_the_others(kept):
    world = kept.world
    sleepers = [kept, Kept(world, "other.localhost")]
    with store_down(world):
        for sleeper in sleepers:
            sleeper.park(sleeper.host)
    (chunk,) = (path for path in kept.paths.outbox.glob("*/*") if path.name != MANIFEST)
    data.flip_bit(chunk, 20)
    world.stop()
    assert (len(kept.chunks), len(sleepers[1].chunks), world.unsaved) == (1, 1, [])


def test_a_wake_that_a_stop_cuts_short_does_not_hide_what_the_last_box_left(kept):
    world = kept.world
    world.jobs.takes = {"capture": 100}
    kept.write("a")
    world.stop()
    world.jobs.takes = {"examine": 5}
    world.start("60s")
    world.advance(1)
    visit = world.spawn(world.box.instances.visit(kept.host, b"/", b"tests", b"GET"))
    world.advance(1)
    visit.cancel()
    world.stop()
    assert (bool(kept.chunks), world.unsaved) == (True, [])


@pytest.mark.parametrize(("capture_takes", "is_saved"), [(10, True), (100, False)])
def test_a_stop_finishes_a_repair_or_knows_it_unsaved(kept, capture_takes, is_saved):
    world = kept.world
    kept.park("a")
    data.flip_bit(*kept.chunks, 20)
    world.jobs.takes = {"capture": capture_takes}
    drill = world.spawn(operations.verify(world.box, world.caller, kept.host, everything=False))
    world.advance(5)
    drill.cancel()
    world.stop()
    assert world.unsaved == ([] if is_saved else [kept.record.id])
    if is_saved:
        shutil.rmtree(kept.paths.root)
        world.start("60s")
        assert kept.read() == ["a"]


def test_a_command_that_leaves_as_its_upload_finds_damage_leaves_the_save_owed(kept, monkeypatch):
    world = kept.world
    empty_the_store_under_a_photo(kept)
    with store_down(world):
        kept.park("b")
    slow_down(monkeypatch, saving, "dequeue", 1)
    sending = world.spawn(kept.instance.ask(Save(None)))
    world.advance(0.5)
    assert sending.cancel()
    world.stop()
    shutil.rmtree(kept.paths.root)
    world.start("60s")
    assert kept.read() == ["a", "b"]


def test_a_stop_tries_again_where_catching_up_fails(kept, monkeypatch):
    world = kept.world
    world.jobs.takes = {"capture": 100}
    kept.write("a")
    world.stop()
    world.jobs.takes = {"capture": 10}
    capture, failures = saving.capture, [OSError("the disk is busy")]

    @functools.wraps(capture)
    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return capture(*arguments)

    monkeypatch.setattr(saving, "capture", fail_once)
    world.start("60s")
    world.stop()
    assert (failures, bool(kept.chunks), world.unsaved) == ([], True, [])


def test_a_stop_goes_on_for_as_long_as_an_upload_advances(kept, monkeypatch):
    world, run = kept.world, kept.world.jobs.run

    async def slowly(priority, job, *arguments, **options):
        for done in range(1, 20) if job.__name__ == "upload" else ():
            await asyncio.sleep(50)
            progress.tell({"stage": "uploading", "done": done, "total": 20})
        return await run(priority, job, *arguments, **options)

    monkeypatch.setattr(world.jobs, "run", slowly)
    kept.write("a")
    world.stop()
    assert len(list(kept.in_store.glob("snapshots/*"))) == 1
    world.engine.require_all_saved()
