"""The same cases against the simulation's fake data effects and the real ones."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from carlos.model.errors import CarlosError, Damaged, NoGoodCopy, StoreDown, Unavailable
from carlos.model.fleet import taken_over
from carlos.model.instance import messages as m
from carlos.model.snapshots import KEEP_RECENT, Occasion
from tests.contract.data_effects import MIGRATING, FakeRig, RealRig
from tests.support.world import World, directory_in_memory


@pytest.fixture(params=["fake", "real"])
def rig(request):
    if request.param == "fake":
        yield FakeRig()
        return
    with directory_in_memory() as directory, closing(World(Path(directory))) as world:
        yield RealRig(world)


# Checks.


def test_a_new_instance_is_sound_and_has_nothing_to_capture(rig):
    finding = rig.check()
    assert (finding.fault, finding.has_files, finding.is_absent) == (None, False, False)
    assert (rig.capture(), rig.is_surveyed_as_saved) == (None, True)


def test_a_check_names_the_snapshot_that_holds_the_copy_until_the_app_writes(rig):
    rig.state.version = "v1"
    snapshot = rig.park("a")
    rig.restart()
    assert rig.is_surveyed_as_saved
    assert (rig.check().saved_as, rig.check().version) == (snapshot.name, "v1")
    rig.run_app()
    assert rig.check().saved_as == snapshot.name
    rig.run_app("b")
    assert (rig.check().saved_as, rig.is_surveyed_as_saved) == (None, False)


def test_a_crash_leaves_sound_files_in_use_and_unsaved(rig):
    rig.park("a")
    rig.run_app("b", stops_cleanly=False)
    finding = rig.check()
    assert (finding.fault, finding.saved_as, finding.was_changed) == (None, None, False)
    assert rig.writes == ["a", "b"]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_sound_change_to_a_sleeper_is_kept_and_reported(rig, restarts):
    rig.park("a")
    if restarts:
        rig.restart()
    rig.write("b")
    finding = rig.check()
    assert (finding.fault, finding.saved_as, finding.was_changed) == (None, None, True)


@pytest.mark.parametrize("restarts", [False, True])
def test_damage_to_a_sleeper_is_a_fault_of_the_whole_copy(rig, restarts):
    rig.park("a")
    if restarts:
        rig.restart()
    rig.wreck()
    finding = rig.check()
    assert ("app.db is damaged" in finding.fault, finding.unreadable) == (True, ())


@pytest.mark.parametrize("dies", ["app", "box"])
def test_a_database_that_a_crash_left_unreadable_goes_back_with_a_notice(rig, dies):
    rig.park("a")
    rig.open()
    rig.write("b")
    rig.wreck()
    rig.close(cleanly=False) if dies == "app" else rig.restart()
    assert rig.check().unreadable == ("app.db",)
    installed = rig.fetch()
    assert (rig.writes, installed.epoch, "went back" in installed.notice.text) == (["a"], 2, True)


def test_a_copy_from_an_earlier_epoch_is_a_fault(rig):
    rig.park("a")
    rig.amend(epoch=2)
    assert rig.check().fault


# Captures.


def test_only_a_deliberate_capture_repeats_unchanged_data(rig):
    snapshot = rig.park("a")
    again = rig.capture()
    assert (again.is_new, again.snapshot) == (False, snapshot)
    assert rig.capture(Occasion.BACKUP).is_new


def test_a_park_after_an_online_capture_is_a_snapshot_of_its_own(rig):
    rig.open()
    rig.write("a")
    rig.upload(rig.capture(Occasion.ONLINE).snapshot)
    assert not rig.capture(Occasion.ONLINE).is_new
    rig.close()
    assert rig.check().saved_as is None
    assert rig.capture().is_new


def test_a_capture_at_rest_refuses_files_that_changed_after_their_check(rig):
    rig.run_app("a")
    rig.check()
    rig.write("b")
    with pytest.raises(CarlosError, match="the files changed"):
        rig.capture()
    assert rig.check().outbox is None


def test_a_snapshot_in_the_outbox_outlives_a_restart(rig):
    rig.run_app("a")
    rig.check()
    snapshot = rig.capture().snapshot
    rig.restart()
    assert not rig.is_surveyed_as_saved
    assert (rig.check().outbox, rig.check().saved_as) == (snapshot, snapshot.name)


def park_damaged(rig):
    rig.open()
    rig.write("b")
    rig.damage_as_the_app()
    rig.close()
    assert rig.check().fault is None
    captured = rig.capture()
    rig.upload(captured.snapshot)
    return captured


def test_what_the_app_damaged_is_saved_marked_and_given_back_as_it_is(rig):
    rig.park("a")
    captured = park_damaged(rig)
    assert (captured.snapshot.is_damaged, "app.db is damaged" in captured.damage) == (True, True)
    assert rig.evict()
    installed = rig.fetch()
    assert (installed.fetched, installed.notice, rig.check().fault) == (
        captured.snapshot,
        None,
        None,
    )


def test_a_crash_never_goes_back_to_a_snapshot_with_the_same_damage(rig):
    rig.park("a")
    park_damaged(rig)
    rig.install("imported")
    rig.do(m.Unstage())
    rig.open()
    rig.wreck()
    rig.close(cleanly=False)
    assert (bool(rig.fetch().notice), rig.writes) == (True, ["a"])


def test_damage_that_a_snapshot_already_holds_is_no_fault_after_a_crash(rig):
    rig.park("a")
    rig.open()
    rig.write("b")
    rig.wreck()
    damaged = rig.capture(Occasion.ONLINE).snapshot
    assert rig.upload(damaged).is_damaged
    rig.close(cleanly=False)
    assert rig.check().fault is None


# Uploads.


def test_an_upload_to_a_store_that_is_down_can_be_repeated(rig):
    rig.run_app("a")
    rig.check()
    snapshot = rig.capture().snapshot
    with rig.store_down(), pytest.raises(StoreDown):
        rig.upload(snapshot)
    assert rig.in_store == []
    rig.verify(rig.upload(snapshot))
    assert (rig.in_store, rig.check().outbox) == ([snapshot], None)


def test_an_upload_drops_older_snapshots_from_the_outbox(rig):
    for write in "ab":
        rig.run_app(write)
        rig.check()
        newest = rig.capture().snapshot
    rig.verify(rig.upload(newest))
    assert (rig.in_store, rig.check().outbox) == ([newest], None)


def test_an_upload_that_builds_on_a_lost_piece_fails_and_a_fresh_one_mends_it(rig):
    first = rig.park("a")
    rig.lose_piece(1, "a")
    with pytest.raises(Damaged):
        rig.park("b")
    assert (rig.in_store, rig.check().outbox) == ([first], None)
    rig.verify(rig.upload(rig.capture(is_afresh=True).snapshot))


def test_only_reading_back_finds_a_damaged_piece_and_a_fresh_snapshot_mends_it(rig):
    rig.park("a")
    rig.damage_piece(1, "a")
    second = rig.park("b")
    with pytest.raises(Damaged):
        rig.verify(second)
    repair = rig.capture(Occasion.REPAIR, is_afresh=True).snapshot
    rig.verify(rig.upload(repair))


def test_a_store_that_is_down_is_not_taken_for_a_damaged_one(rig):
    snapshot = rig.park("a")
    with rig.store_down(), pytest.raises(StoreDown):
        rig.verify(snapshot)


def test_thinning_keeps_the_newest_and_what_they_need(rig):
    snapshots = [rig.park(f"write-{number}") for number in range(KEEP_RECENT + 2)]
    rig.do(m.Thin())
    assert rig.in_store == snapshots[2:]
    rig.verify(snapshots[2])


# Drops and fetches.


def test_a_dropped_copy_is_absent_and_comes_back_without_a_notice(rig):
    rig.state.version = "v1"
    snapshot = rig.park("a")
    assert (rig.evict(), rig.writes, rig.check().is_absent) == (True, [], True)
    assert rig.is_surveyed_as_saved
    installed = rig.fetch()
    assert (installed.epoch, installed.fetched, installed.notice) == (1, snapshot, None)
    finding = rig.check()
    assert (rig.writes, finding.version, finding.was_changed) == (["a"], "v1", False)


@pytest.mark.parametrize("work", [m.Drop, m.Discard])
def test_a_copy_that_has_changed_since_its_snapshot_is_not_removed(rig, work):
    rig.park("a")
    rig.write("b")
    assert not rig.perform(work())
    assert rig.writes == ["a", "b"]


def test_a_released_copy_that_the_store_has_is_discarded(rig):
    rig.park("a")
    rig.perform(m.Discard())
    assert rig.writes == []


def test_a_lost_copy_comes_back_in_a_new_epoch_with_a_notice(rig):
    rig.park("a")
    rig.lose_disk()
    finding = rig.check()
    assert (bool(finding.fault), finding.has_files, finding.is_absent) == (True, False, False)
    installed = rig.fetch()
    assert (rig.writes, installed.epoch, installed.fetched) == (["a"], 2, None)
    assert ("went back" in installed.notice.text, installed.set_aside) == (True, None)


@pytest.mark.parametrize("harm", ["lose_piece", "damage_piece"])
def test_a_fetch_passes_over_a_snapshot_with_a_bad_piece_and_says_so(rig, harm):
    rig.park("a")
    rig.park("b")
    rig.evict()
    getattr(rig, harm)(1, "b")
    installed = rig.fetch()
    assert (rig.writes, installed.epoch, "went back" in installed.notice.text) == (["a"], 2, True)


@pytest.mark.parametrize("harm", ["lose_piece", "damage_piece"])
def test_a_fetch_with_no_good_snapshot_installs_nothing(rig, harm):
    rig.park("a")
    rig.evict()
    getattr(rig, harm)(1, "a")
    with pytest.raises(NoGoodCopy):
        rig.fetch()
    assert rig.check().is_absent


def test_a_fetch_from_a_store_that_is_down_is_unavailable(rig):
    rig.park("a")
    rig.evict()
    with rig.store_down(), pytest.raises(Unavailable) as raised:
        rig.fetch()
    assert type(raised.value) is Unavailable  # the machine retries a StoreDown differently
    assert rig.fetch().notice is None


def test_a_fetch_waits_for_a_store_whose_log_may_be_ahead_of_the_outbox(rig):
    rig.run_app("a")
    rig.check()
    rig.capture()
    rig.wreck()
    with rig.store_down(), pytest.raises(Unavailable):
        rig.fetch()
    assert (bool(rig.fetch().notice), rig.writes) == (True, ["a"])


def test_without_a_log_a_fetch_uses_the_outbox_while_the_store_is_down(rig):
    rig.state.settings = replace(rig.state.settings, keeps_log=False)
    rig.run_app("a")
    rig.check()
    rig.capture()
    rig.wreck()
    with rig.store_down():
        installed = rig.fetch()
    assert (rig.writes, bool(installed.notice), bool(installed.set_aside)) == (["a"], True, True)


# Installations and migrations.


def test_an_import_begins_an_epoch_and_sets_the_old_files_aside(rig):
    rig.park("a")
    installed = rig.install("imported")
    assert (installed.epoch, installed.notice, bool(installed.set_aside)) == (2, None, True)
    rig.do(m.Unstage())
    assert (rig.writes, rig.check().saved_as) == (["imported"], None)
    assert rig.capture().snapshot.epoch == 2


def test_an_import_over_a_damaged_copy_leaves_a_notice(rig):
    rig.park("a")
    rig.wreck()
    rig.check()
    assert "the data was replaced after app.db is damaged" in rig.install("imported").notice.text


def test_after_a_crash_a_check_finishes_the_installation_as_often_as_needed(rig):
    rig.park("a")
    before = rig.state.status
    installed = rig.install("imported")
    for _ in range(2):
        rig.restart(before)
        assert not rig.is_surveyed_as_saved
        assert (rig.check(), rig.writes) == (installed, ["imported"])
    rig.do(m.Unstage())
    assert rig.check().fault is None


@pytest.mark.parametrize("dies", ["migration", "box"])
def test_a_migration_that_is_not_kept_is_undone_in_the_same_epoch(rig, dies):
    rig.park("a")
    rig.open(migrates=True)
    rig.write("half")
    assert (rig.close() if dies == "migration" else rig.restart()) is None
    installed = rig.check()
    assert (installed.epoch, installed.notice, installed.set_aside) == (1, None, None)
    rig.do(m.Unstage())
    assert (rig.writes, rig.check().migrated) == (["a"], ())


def test_a_kept_migration_survives_a_crash_and_travels_with_the_snapshot(rig):
    rig.park("a")
    rig.open(migrates=True)
    rig.write("whole")
    assert rig.do(m.KeepMigration(MIGRATING)) == ("r2",)
    rig.restart()
    assert (rig.check().migrated, rig.writes) == (("r2",), ["a", "whole"])
    rig.upload(rig.capture().snapshot)
    rig.evict()
    rig.fetch()
    assert rig.check().migrated == ("r2",)


# Takeovers.


def take_over_with_an_unrecorded_snapshot(rig, lost_at):
    rig.park("a")
    recorded, unrecorded = rig.state.status, rig.park("b")
    rig.lose_disk()
    rig.restart(taken_over(recorded, lost_at, "old"))
    return unrecorded


def test_a_search_finds_what_a_lost_box_stored_before_the_takeover(rig):
    unrecorded = take_over_with_an_unrecorded_snapshot(rig, lost_at=rig.utc + 1)
    with rig.store_down(), pytest.raises(StoreDown):
        rig.do(m.Search())
    assert rig.do(m.Search()) == m.Found(unrecorded, None)
    assert (rig.fetch().fetched, rig.writes) == (unrecorded, ["a", "b"])


def test_what_a_lost_box_stored_after_the_takeover_is_neither_used_nor_removed(rig):
    late = take_over_with_an_unrecorded_snapshot(rig, lost_at=rig.utc - 1)
    assert rig.do(m.Search()) == m.Found(None, None)
    assert (rig.fetch().notice, rig.writes) == (None, ["a"])
    rig.do(m.Thin())
    assert late in rig.in_store
