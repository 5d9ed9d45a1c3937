"""What a wake makes of the local copy, and restore."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from carlos.control.operations import data as operations
from carlos.model.errors import WakeFailed
from tests.support import data
from tests.support.fake_runtime import answering
from tests.support.keeping import Kept


def replace_with_a_new_database(kept):
    kept.db.unlink()
    with closing(sqlite3.connect(kept.db)) as db:
        db.execute("PRAGMA journal_mode = WAL")


LOSSES = {
    "damaged": lambda kept: data.wreck(kept.db),
    "overwritten": lambda kept: kept.db.write_text("not a database"),
    "emptied": lambda kept: os.truncate(kept.db, 0),
    "new": replace_with_a_new_database,
    "deleted": lambda kept: kept.db.unlink(),
    "no data directory": lambda kept: shutil.rmtree(kept.paths.data),
    "no directory at all": lambda kept: shutil.rmtree(kept.paths.root),
}


def test_an_untouched_copy_is_not_read_after_a_restart_either(kept):
    world = kept.world
    kept.park("a")
    world.stop()
    world.jobs.ran.clear()
    world.start("60s")
    assert kept.read() == ["a"]
    assert {"examine", "capture", "restore_newest"}.isdisjoint(world.jobs.ran)


def test_a_sound_change_while_asleep_is_kept_and_reported(kept):
    kept.park("a")
    data.write(kept.db, "b")
    assert kept.read() == ["a", "b"]
    (notice,) = kept.notices
    assert "changed while it slept" in notice
    kept.do(operations.dismiss_notices)
    assert kept.notices == []


def test_what_a_crash_leaves_is_checked_and_kept_without_a_notice(kept):
    world = kept.world
    kept.park("a")
    kept.write("b")
    data.leave_in_wal(kept.db, "c")
    world.jobs.takes = {"examine": 10}
    world.runtime.servers[-1].crash()
    world.advance(1)
    asked = world.now
    assert (kept.read(), kept.notices) == (["a", "b", "c"], [])
    assert world.now == asked + 10


BY_THE_APP = [loss for loss in LOSSES if "directory" not in loss]


@pytest.mark.parametrize("is_evicted", [False, True])
@pytest.mark.parametrize("loss", BY_THE_APP)
def test_what_the_app_left_is_what_it_gets_back(make_world, loss, is_evicted):
    kept = Kept(make_world("60s", disk_budget=0 if is_evicted else None))
    kept.park("a")
    kept.world.visit()
    (kept.paths.data / "upload").write_text("new")
    LOSSES[loss](kept)
    left = data.tree(kept.paths.data)
    kept.sleep()
    assert kept.paths.data.exists() != is_evicted
    kept.world.stop()
    kept.world.start("60s")
    kept.world.visit()
    assert (data.tree(kept.paths.data), kept.occasions) == (left, ["park", "park-damaged"])
    (notice,) = kept.notices
    assert "carlos db restore --host app.localhost --snapshot 1" in notice


def test_after_a_crash_only_the_unreadable_database_goes_back(kept):
    kept.world.visit()
    data.write(cache := kept.paths.data / "cache.db", "old")
    kept.park("a")
    kept.write("b")
    (kept.paths.data / "upload").write_text("new")
    data.wreck(cache)
    kept.world.runtime.servers[-1].crash()
    kept.world.advance(5)
    assert "in cache.db alone" in kept.notices[0]
    shutil.rmtree(kept.paths.root)  # so the rest was saved, and without a wake
    assert (kept.read(), data.read(cache)) == (["a", "b"], ["old"])
    assert (kept.paths.data / "upload").read_text() == "new"


def test_a_failed_check_that_leaves_a_database_readable_is_kept_after_a_crash_too(kept):
    kept.park("a")
    kept.write("b")
    with closing(sqlite3.connect(kept.db)) as db:
        db.executescript(
            """INSERT INTO notes VALUES (NULL); PRAGMA writable_schema = ON;
            UPDATE sqlite_master SET sql = 'CREATE TABLE notes (value NOT NULL)'"""
        )
    kept.world.runtime.servers[-1].crash()
    kept.sleep()
    assert (kept.read(), kept.occasions) == (["a", "b", None], ["park", "park-damaged"])


@pytest.mark.parametrize(
    ("loss", "when"),
    [
        (loss, when)
        for loss in LOSSES
        for when in ("asleep", "box stopped", "awake", "crash")
        if not (when == "awake" and loss in BY_THE_APP)
    ],
)
def test_a_lost_copy_is_set_aside_and_the_newest_snapshot_restored(kept, loss, when):
    world = kept.world
    kept.park("a")
    kept.park("b")
    taken_at = kept.snapshots[-1].taken_at
    if when in ("awake", "crash"):
        world.visit()
    if when == "box stopped":
        world.stop()
    LOSSES[loss](kept)
    left = data.tree(kept.paths.data)
    if when == "box stopped":
        world.start("60s")
    if when == "crash":
        world.runtime.servers[-1].crash()
    kept.sleep()

    assert kept.read() == ["a", "b"]
    assert [data.tree(aside) for aside in kept.paths.set_aside.glob("*")] == (
        [left] if left else []
    )
    world.stop()
    world.start("60s")
    (notice,) = kept.notices
    assert f"the data went back to {taken_at} (snapshot 2)" in notice


def test_plain_files_alone_are_data_too(kept):
    kept.world.visit()
    (note := kept.paths.data / "note").write_text("hello")
    kept.sleep()
    note.unlink()
    kept.world.visit()
    assert note.read_text() == "hello"


def test_an_app_may_remove_its_other_databases_but_nothing_else_may(kept):
    kept.write("a")
    for name in ("cache.db", "orders.db"):
        data.write(kept.paths.data / name, name)
    kept.sleep()
    kept.world.visit()
    (kept.paths.data / "cache.db").unlink()
    kept.sleep()
    assert kept.row.data_problems == []
    (kept.paths.data / "orders.db").unlink()
    kept.world.visit()
    assert sorted(data.tree(kept.paths.data)) == ["app.db", "orders.db"]


def test_a_damaged_snapshot_is_passed_over(kept):
    kept.park("a")
    older = kept.chunks
    kept.park("b")
    os.truncate(*(kept.chunks - older), 20)
    kept.db.unlink()
    assert kept.read() == ["a"]
    assert "(snapshot 1)" in kept.notices[0]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("snapshot", ["damaged", "never finished"])
def test_with_no_good_copy_the_app_is_not_started(kept, loss, snapshot):
    world = kept.world
    world.jobs.takes = {"capture": 30} if snapshot == "never finished" else {}
    kept.park("a")
    for chunk in kept.chunks:
        data.flip_bit(chunk, 20)
    LOSSES[loss](kept)
    left = data.tree(kept.paths.data)
    for _ in range(2):
        with pytest.raises(WakeFailed, match="no snapshot"):
            world.visit()
        world.advance(600)
    assert (len(world.runtime.servers), kept.row.state) == (1, "failed")
    assert data.tree(kept.paths.data) == left


def test_a_copy_from_before_a_restore_never_wins(kept, tmp_path):
    kept.park("a")
    kept.park("b")
    shutil.copytree(kept.paths.root, tmp_path / "old")
    kept.restore(1)
    shutil.rmtree(kept.paths.root)
    shutil.copytree(tmp_path / "old", kept.paths.root, copy_function=shutil.copy)
    assert kept.read() == ["a"]
    assert "from before a restore" in kept.notices[0]


def test_a_restore_lets_a_tick_finish_holds_visitors_and_can_be_undone(kept):
    world = kept.world
    kept.park("a")
    kept.write("b")
    world.runtime.handler = answering(200, after=100)
    world.schedule(every="1d")
    world.run_now()
    world.advance(1)
    world.jobs.takes = {"capture": 10}
    settings = operations.RestoreSettings(snapshot=1)
    restoring = world.spawn(
        operations.restore_snapshot(world.box, world.caller, kept.host, settings)
    )
    world.advance(50)
    assert kept.read() == ["a", "b"]
    world.advance(52)
    assert (world.runtime.ticks[0].finished, world.runtime.running()) == (True, [])
    assert kept.read() == ["a"]
    kept.restore(world.run(restoring).undo.id)
    assert kept.read() == ["a", "b"]
    assert [snapshot.epoch for snapshot in kept.snapshots] == [1, 1, 2, 2, 3]


def test_replaced_data_stays_if_the_snapshot_that_would_undo_it_is_rotten(kept):
    kept.park("a")
    older = kept.chunks
    kept.park("b")
    data.flip_bit(*(kept.chunks - older), 20)
    replacement = kept.restore(1)
    assert (replacement.undo, replacement.set_aside) == (None, True)
    assert data.read(*kept.paths.set_aside.glob("*/app.db")) == ["a", "b"]


def test_an_app_may_overwrite_an_uploaded_database_with_any_file(kept):
    kept.write("a")
    data.write(upload := kept.paths.data / "upload", "theirs")
    kept.sleep()
    kept.write("b")
    upload.write_text("id,name")
    kept.sleep()
    assert (kept.read(), kept.notices, len(kept.snapshots)) == (["a", "b"], [], 2)


def test_another_database_that_a_crash_left_empty_is_restored(kept):
    kept.world.visit()
    data.write(orders := kept.paths.data / "orders.db", "a")
    kept.sleep()
    kept.world.visit()
    os.truncate(orders, 0)
    kept.world.runtime.servers[-1].crash()
    kept.sleep()
    kept.world.visit()
    assert data.read(orders) == ["a"]


@pytest.mark.parametrize("page_size", [512, 8192, 65536])
def test_a_database_with_no_tables_yet_is_no_loss(kept, page_size):
    kept.world.visit()
    with closing(sqlite3.connect(kept.db)) as db:
        db.executescript(f"PRAGMA page_size = {page_size}; PRAGMA journal_mode = WAL")
    kept.sleep()
    kept.park("a")
    assert (kept.read(), kept.notices) == (["a"], [])


def test_a_copy_that_lost_its_label_is_judged_on_its_files(kept):
    kept.park("a")
    kept.restore(1)
    kept.world.jobs.takes = {"capture": 30}
    kept.park("b")
    kept.paths.label.write_text("{")
    assert kept.read() == ["a", "b"]
    kept.world.advance(100)
    kept.paths.label.unlink()
    os.truncate(kept.db, 0)
    assert kept.read() == ["a", "b"]


def test_a_label_of_a_newer_format_is_refused(kept):
    kept.park("a")
    kept.paths.label.write_text('{"format": 2, "epoch": "of another shape"}')
    with pytest.raises(WakeFailed, match="upgrade carlos"):
        kept.read()
