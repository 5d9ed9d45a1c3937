"""Moments at which a handover, a stop or a deploy meets other work, with the real effects."""

import asyncio
import errno
from contextlib import closing

import pytest

from carlos.base import files
from carlos.control.operations import data as operations
from carlos.control.operations import deleting
from carlos.model.errors import CarlosError, Closed, WakeFailed
from carlos.model.fleet import LEASE_MARGIN
from carlos.model.instance import messages as m
from carlos.storage import saving
from tests.support import data
from tests.support.handovers import TwoBoxes
from tests.support.keeping import Kept


@pytest.fixture
def boxes(kept):
    with closing(TwoBoxes(kept)) as boxes:
        yield boxes


def start(kept, operation, *arguments, **options):
    world = kept.world
    return world.spawn(operation(world.box, world.caller, kept.host, *arguments, **options))


@pytest.mark.parametrize(
    ("check_takes", "is_accepted"),
    [(5, True), (15, False), (25, False), (35, False)],
    ids=["first upload", "last upload", "release", "gone"],
)
def test_an_import_during_a_drain_is_refused_or_reaches_the_next_owner(
    kept, boxes, check_takes, is_accepted
):
    world = kept.world
    kept.write("old")
    data.write(upload := world.layout.incoming / "upload", "imported")
    world.jobs.takes, boxes.answer_takes = {"accept": check_takes, "upload": 10}, 10
    importing = start(kept, operations.import_data, upload, is_archive=False)
    boxes.drain()
    world.advance(200)
    assert boxes.has_released
    assert type(importing.exception()) is (type(None) if is_accepted else Closed)
    assert data.read(boxes.directory_of_b() / "app.db") == ["imported" if is_accepted else "old"]


def test_a_drain_carries_the_uploads_that_arrived_beside_a_damaged_cache(kept, boxes):
    kept.write("a")
    data.write(cache := kept.paths.data / "cache.db", "cached")
    kept.sleep()
    kept.world.visit()
    data.wreck(cache)
    for number in range(20):
        (kept.paths.data / f"upload-{number}").write_text(str(number))
    boxes.drain()
    kept.world.advance(10)
    assert boxes.has_released
    assert len(list(boxes.directory_of_b().glob("upload-*"))) == 20
    assert ["cache.db is damaged" in notice.text for notice in boxes.status.notices] == [True]


def test_a_drain_keeps_an_instance_for_as_long_as_its_snapshots_fail(kept, boxes, monkeypatch):
    def capture(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    kept.park("a")
    kept.write("b")
    with monkeypatch.context() as patch:
        patch.setattr(saving, "capture", capture)
        boxes.drain()
        kept.world.advance(600)
        assert (boxes.has_released, kept.read()) == (False, ["a", "b"])
    kept.world.advance(10)
    assert boxes.has_released
    assert data.read(boxes.directory_of_b() / "app.db") == ["a", "b"]


def test_a_backup_that_the_store_has_does_not_fail_with_the_next_snapshot(kept, monkeypatch):
    def capture(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def commit_slowly(**changes):
        await asyncio.sleep(10)
        return await commit(**changes)

    world, commit = kept.world, kept.world.box.catalog.commit
    kept.write("a")
    world.jobs.takes = {"upload": 100}
    backup = start(kept, operations.back_up)
    world.advance(1)
    kept.write("b")
    with monkeypatch.context() as patch:
        patch.setattr(saving, "capture", capture)
        patch.setattr(world.box.catalog, "commit", commit_slowly)
        world.advance(200)
    assert (backup.exception(), kept.occasions) == (None, ["backup"])


@pytest.mark.parametrize("slow_job", ["capture", "upload"])
def test_a_box_that_has_lost_its_lease_stops_at_once_and_keeps_its_writes(kept, slow_job):
    world, other = kept.world, Kept(kept.world, "other.localhost")
    world.jobs.takes = {slow_job: 1000}
    kept.park("being saved")
    other.write("awake")
    world.loop.call_soon(world.box.instances.tell_all, m.Fenced())
    lost_at = world.now
    world.stop()
    assert world.now - lost_at < LEASE_MARGIN
    world.jobs.takes = {}
    world.start("60s")
    assert (kept.read(), other.read()) == (["being saved"], ["awake"])
    assert kept.notices == other.notices == []


def test_a_drill_that_ends_during_a_release_leaves_the_next_owners_status_alone(kept, boxes):
    world = kept.world
    kept.park("a")
    world.jobs.takes, boxes.answer_takes = {"rehearse": 10}, 30
    drill = start(kept, operations.verify, everything=False)
    world.advance(1)
    boxes.drain()
    world.advance(15)
    assert boxes.has_released
    claimed = boxes.claim_for_b()
    world.advance(100)
    assert (boxes.status, type(drill.exception())) == (claimed, Closed)


def test_a_status_that_reaches_the_catalog_after_a_takeover_is_not_written(
    kept, boxes, monkeypatch
):
    world, commit = kept.world, boxes.catalog.commit

    async def commit_late(**changes):
        await asyncio.sleep(10)
        return await commit(**changes)

    kept.park("a")
    monkeypatch.setattr(boxes.catalog, "commit", commit_late)
    drill = start(kept, operations.verify, everything=False)
    world.advance(5)
    claimed = boxes.claim_for_b()
    world.advance(100)
    assert (boxes.status, type(drill.exception())) == (claimed, Closed)


def test_a_stop_that_cannot_remove_its_sockets_still_parks_and_a_restore_works(kept, monkeypatch):
    runtime, close = kept.world.runtime, kept.world.runtime.close

    async def fail_to_close(record):
        await close(record)
        raise OSError(errno.ENOTEMPTY, "Directory not empty")

    monkeypatch.setattr(runtime, "close", fail_to_close)
    kept.park("a")
    assert kept.occasions == ["park"]
    kept.write("b")
    kept.restore(1)
    assert kept.read() == ["a"]


def test_a_purge_that_has_failed_can_be_repeated_and_the_host_made_again(kept, monkeypatch):
    world, remove_tree = kept.world, files.remove_tree

    def fail_on_the_instance(path):
        if path == kept.paths.root:
            raise OSError(errno.EIO, "Input/output error")
        remove_tree(path)

    kept.park("a")
    with monkeypatch.context() as patch:
        patch.setattr(files, "remove_tree", fail_on_the_instance)
        with pytest.raises(CarlosError, match="Input/output error"):
            world.do(deleting.delete_instance, "app", kept.host, purge=True)
    assert "cannot finish deleting" in world.take_errors()[0]
    world.do(deleting.delete_instance, "app", kept.host, purge=True)
    world.advance(20)
    assert not (kept.paths.root.exists() or kept.in_store.exists())
    (again := Kept(world)).write("new")
    assert again.read() == ["new"]


@pytest.mark.parametrize("is_visited", [False, True])
def test_a_rebalance_moves_a_sleeper_unless_it_is_woken_while_it_is_read_back(
    kept, request, is_visited
):
    (world := kept.world).add("other.localhost")
    boxes = request.getfixturevalue("boxes")
    kept.park("a")
    stay = world.enter("other.localhost")  # so that only one of the two could be moved
    world.jobs.takes = {"verify": 10}
    boxes.start()
    world.advance(25)
    assert isinstance(kept.instance.state.transfer, m.Verify)
    if is_visited:
        world.visit()
    world.advance(30)
    assert (boxes.has_released, bool(world.runtime.running())) == (not is_visited, is_visited)
    stay.leave()


def test_after_a_failed_overlapping_deploy_snapshots_name_the_release_that_served(kept):
    world = kept.world
    kept.write("a")
    world.runtime.broken.add("v2")
    with pytest.raises(WakeFailed):
        world.deploy("v2")
    kept.write("b")
    kept.do(operations.back_up)
    kept.park("c")
    series = kept.instance.data.series
    versions = [series.manifest(snapshot).about["version"] for snapshot in series.stored()]
    assert versions == ["v1"] * 3


def test_a_box_claims_what_it_released_only_once_that_handover_has_ended(kept, boxes):
    world = kept.world
    kept.park("a")
    boxes.answer_takes = 30
    boxes.drain()
    world.advance(1)
    assert boxes.has_released
    boxes.take_part_alone()
    world.advance(28)
    assert (boxes.claims, kept.db.exists()) == ([], True)
    world.advance(3)
    assert (boxes.claims, kept.db.exists()) == ([kept.record.id], False)
