"""When snapshots are taken, uploaded, thinned and drilled, and when local copies go."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from carlos.control.operations import data as operations
from carlos.control.operations import deleting
from carlos.model.errors import StoreDown
from carlos.model.times import DAY, HOUR
from carlos.storage.snapshots.transfer import thin
from tests.support import data
from tests.support.keeping import WINDOW, Kept, empty_the_store_under_a_photo, store_down


def test_a_sleep_takes_a_snapshot_only_if_something_changed(kept):
    kept.world.visit()
    kept.sleep()
    assert kept.snapshots == []
    kept.park("a")
    kept.world.jobs.ran.clear()
    kept.read()
    kept.sleep()
    assert {"capture", "examine"}.isdisjoint(kept.world.jobs.ran)
    kept.park("b")
    assert kept.occasions == ["park", "park"]


def test_a_park_checkpoints(kept):
    kept.write("a")
    data.leave_in_wal(kept.db, "b")
    kept.sleep()
    assert list(data.tree(kept.paths.data)) == ["app.db"]


def test_a_wake_cancels_a_park_which_publishes_nothing(kept):
    world = kept.world
    world.jobs.takes = {"capture": 30, "examine": 30}
    kept.park("a")
    asked = world.now
    assert kept.read() == ["a"]
    assert world.now == asked
    world.advance(WINDOW - 1)
    assert kept.snapshots == []
    world.advance(40)
    assert kept.occasions == ["park"]


def test_data_is_saved_within_five_minutes_even_if_every_park_is_cancelled(kept):
    kept.world.jobs.takes = {"capture": 100}
    for number in range(7):
        kept.park(number)
    assert kept.occasions == ["online"]


@pytest.mark.parametrize("holder", ["visitor", "schedule", "always on"])
def test_whatever_keeps_it_awake_a_change_is_saved_after_five_minutes(kept, holder):
    world = kept.world
    kept.write("a")
    stay = world.enter() if holder == "visitor" else None
    if holder == "schedule":
        world.schedule(every="30s")
    if holder == "always on":
        world.add(hibernate=False)
    world.advance_to(299)
    assert kept.snapshots == []
    world.advance_to(301)
    assert kept.occasions == ["online"]
    world.advance_to(1000)
    assert kept.occasions == ["online"]
    data.write(kept.db, "b")
    world.advance_to(1201)
    assert (kept.occasions, kept.row.state) == (["online", "online"], "awake")
    if stay:
        stay.leave()


def test_a_snapshot_comes_before_a_change_of_release(kept):
    world = kept.world
    kept.write("a")
    world.jobs.takes = {"capture": 10}
    world.release("v2")
    world.advance(9)
    assert [server.version for server in world.runtime.servers] == ["v1"]
    world.advance(2)
    assert (world.visit(), kept.occasions) == ("v2", ["before-release"])


def test_a_sleeper_whose_park_is_unfinished_is_saved_before_a_new_release_starts(kept):
    kept.world.jobs.takes = {"capture": 30}
    kept.park("a")
    kept.world.release("v2")
    assert (kept.world.visit(), len(kept.snapshots)) == ("v2", 1)


def test_a_database_that_the_app_damaged_is_saved_as_it_is_and_ages_out_no_sound_snapshot(kept):
    kept.park("a")
    kept.world.visit()
    data.wreck(kept.db)
    for number in range(40):
        kept.world.visit()
        (kept.paths.data / "upload").write_text(str(number))
        kept.sleep()
    assert kept.occasions == ["park", *["park-damaged"] * len(kept.occasions[1:])]
    assert "app.db is damaged" in kept.row.data_problems[0]
    (notice,) = kept.notices
    assert "`carlos db restore --host app.localhost --snapshot 1`" in notice
    kept.restore(1)
    assert (kept.read(), kept.row.data_problems) == (["a"], [])


def test_while_the_store_is_down_one_snapshot_waits_and_the_lag_shows(kept):
    kept.park("a")
    with store_down(kept.world):
        for value in "bcd":
            kept.park(value)
        assert len(list(kept.paths.outbox.iterdir())) == 1
        assert kept.row.upload_lag_seconds == pytest.approx(2 * 65 + 5, abs=1)
        assert "cannot use the store" in kept.row.store_error
        for refused in (kept.restore, lambda: kept.do(operations.back_up)):
            with pytest.raises(StoreDown):
                refused()
        kept.paths.data.rename(kept.paths.root / "lost")
        assert kept.read() == list("abcd")
    kept.world.advance(16)
    assert (kept.row.upload_lag_seconds, kept.row.store_error) == (None, None)
    assert kept.occasions == ["park", "backup"]


def test_what_a_store_has_lost_is_sent_again(kept):
    empty_the_store_under_a_photo(kept)
    kept.park("b")
    assert kept.verify().ok


def test_a_new_store_is_filled_without_a_wake(kept):
    world = kept.world
    kept.park("a")
    world.stop()
    world.store = type(world.store)(world.layout.root / "other")
    world.start("60s")
    world.advance(1)
    assert (kept.occasions, len(world.runtime.servers)) == (["park"], 1)


def test_old_snapshots_are_thinned_with_their_chunks(kept):
    for number in range(30):
        kept.park(number)
    assert [snapshot.id for snapshot in kept.snapshots] == list(range(21, 31))
    assert len(kept.chunks) == 10


def test_the_daily_drill_finds_one_flipped_bit_and_the_next_wake_mends_it(kept):
    kept.park("precious")
    kept.world.advance(DAY + HOUR)
    assert kept.row.drilled_at
    assert kept.row.data_problems == []
    data.flip_bit(kept.db, kept.db.read_bytes().index(b"precious"))
    assert data.read(kept.db) == ["qrecious"]
    kept.world.advance(DAY + HOUR)
    assert "app.db changed on disk with no sign of a write" in kept.row.data_problems[0]
    assert len(kept.world.runtime.servers) == 1
    (kept.paths.data / "unrelated").touch()
    assert kept.read() == ["precious"]


def test_the_drill_hashes_a_database_that_keeps_its_journal(kept):
    kept.write("precious")
    with closing(sqlite3.connect(kept.db)) as db:
        db.executescript("PRAGMA journal_mode = PERSIST; INSERT INTO notes VALUES ('more')")
    kept.sleep()
    assert kept.verify().ok
    data.flip_bit(kept.db, kept.db.read_bytes().index(b"precious"))
    assert "no sign of a write" in kept.verify().problems[0]


def test_a_damaged_manifest_costs_no_chunk_and_the_drill_puts_it_back(make_world):
    kept = Kept(make_world("60s", disk_budget=0))
    kept.park("a")
    kept.park("b")
    data.flip_bit(max(kept.in_store.glob("snapshots/*")), 20)
    thin(kept.instance.data.series)
    assert "its manifest was uploaded again" in kept.verify().problems[0]
    assert kept.read() == ["a", "b"]


def test_a_drill_does_not_hold_up_a_wake_from_the_store(make_world):
    kept = Kept(world := make_world("60s", disk_budget=0))
    kept.park("a")
    world.jobs.takes = {"rehearse": 300}
    drill = world.spawn(operations.verify(world.box, world.caller, kept.host, everything=False))
    world.advance(5)
    assert (kept.read(), drill.done()) == (["a"], False)
    assert world.run(drill).ok


def test_a_default_store_that_is_emptied_under_the_box_is_filled_again(kept):
    kept.park("a")
    shutil.rmtree(kept.world.store.root)
    kept.world.store.root.mkdir()
    kept.world.schedule(every="1d")
    kept.world.advance(5)
    assert len(kept.snapshots) == 1


def test_a_member_hears_of_a_deliberate_snapshot_that_never_reached_the_store(kept):
    with store_down(kept.world):
        kept.write("a")
        kept.world.release("v2")
        kept.world.advance(1)
        kept.park("b")
    assert "(before-release) gave way to a newer one" in kept.notices[0]


def test_the_drill_replaces_a_damaged_snapshot_from_a_sound_copy(kept):
    kept.park("a")
    data.flip_bit(*kept.chunks, 20)
    (problem,) = kept.verify().problems
    assert "is damaged; the local copy was saved afresh as snapshot 2" in problem
    assert kept.verify(everything=True).ok


def three_sleepers(world):
    sleepers = [Kept(world, f"{name}.localhost") for name in "abc"]
    for sleeper in sleepers:
        sleeper.park(sleeper.host)
    return sleepers


def test_past_the_budget_the_longest_sleeper_is_dropped_and_comes_back_quietly(make_world):
    sleepers = a, *_ = three_sleepers(make_world("60s", disk_budget=2 * 8192))
    assert [sleeper.db.exists() for sleeper in sleepers] == [False, True, True]
    assert a.verify().ok
    assert (a.read(), a.notices) == (["a.localhost"], [])
    a.sleep()
    assert [sleeper.db.exists() for sleeper in sleepers] == [True, False, True]
    assert a.occasions == ["park"]


def test_no_copy_is_dropped_unless_its_snapshot_verifies_in_the_store(make_world):
    world = make_world("60s", disk_budget=0)
    with store_down(world):
        sleepers = three_sleepers(world)
        assert all(sleeper.db.exists() for sleeper in sleepers)
        world.jobs.takes = {"verify": 20, "capture": 1000}
    world.advance(16)
    data.flip_bit(*sleepers[1].chunks, 20)
    world.advance(900)
    assert [sleeper.db.exists() for sleeper in sleepers[:2]] == [False, True]
    world.advance(HOUR)
    assert (sleepers[1].db.exists(), sleepers[1].occasions) == (False, ["park", "repair"])
    assert sleepers[1].read() == ["b.localhost"]


@pytest.mark.parametrize("way", ["at once", "later", "with the app"])
def test_a_purge_reaches_the_store_even_one_that_is_down(kept, way):
    world = kept.world
    kept.write("a")
    if way == "at once":
        kept.sleep()
    else:
        world.do(deleting.delete_instance, "app", kept.host, purge=False)
        world.advance(1)
    assert kept.chunks
    with store_down(world):
        if way == "at once":
            world.do(deleting.delete_instance, "app", kept.host, purge=True)
        elif way == "later":
            kept.do(deleting.purge_kept)
        else:
            world.do(deleting.delete_app, "app", purge=True)
        world.advance(5)
    world.advance(20)
    assert not (kept.in_store.exists() or kept.paths.root.exists())
