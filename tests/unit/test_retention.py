from hypothesis import given
from hypothesis import strategies as st

from carlos.model.snapshots import Snapshot, retained
from carlos.model.times import DAY, HOUR


def series(times, occasion="park"):
    return [Snapshot(1, number, at, occasion) for number, at in enumerate(times, 1)]


def test_recent_hourly_and_daily_snapshots_are_kept():
    end = 60 * DAY
    kept = {end - s.taken_at for s in retained(series(range(0, end, 300)))}
    assert kept == {
        *(300 * n for n in range(1, 11)),
        *(300 + HOUR * n for n in range(24)),
        *(300 + DAY * n for n in range(30)),
    }


def test_time_alone_removes_nothing():
    snapshots = series(range(0, 30 * 400 * DAY, 400 * DAY))
    assert retained(snapshots) == set(snapshots)


def test_routine_snapshots_do_not_push_out_a_deliberate_one():
    undo = Snapshot(1, 0, 0, "before-restore")
    assert undo in retained([undo, *series(range(1000))])


@given(st.lists(st.integers(0, 90 * DAY), min_size=1))
def test_the_newest_stays_whatever_the_clock_did_and_thinning_twice_changes_nothing(times):
    kept = retained(snapshots := series(times))
    assert snapshots[-1] in kept
    assert retained(kept) == kept


def test_a_name_holds_the_whole_snapshot_and_strangers_are_ignored():
    snapshot = Snapshot(3, 17, 1_900_000_000, "before-release", 4096, "ab" * 16)
    assert Snapshot.named(snapshot.name) == snapshot
    assert Snapshot.named(".partial-12") is Snapshot.named(None) is None
