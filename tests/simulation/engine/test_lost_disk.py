"""Bills, the audit log and data after `--recover`."""

import shutil

import pytest

from carlos.base import files
from carlos.control.operations.accounts import list_audit
from carlos.control.operations.bills import bill
from carlos.control.operations.usage import list_usage
from carlos.db.journal.audit import Act
from carlos.model.prices import parse_rates
from carlos.model.times import DAY, HOUR, MINUTE
from carlos.storage.recovery import recover
from carlos.storage.snapshots import databases
from tests.support import data


@pytest.fixture
def meter_saves():
    """Here they come as often as on a real box."""


def lose_the_disk(world, window="15m", *, stops):
    """Recovers from the store as a stop leaves it, or as it is now."""
    store, layout = world.store.root, world.layout
    before = shutil.copytree(store, store.with_name(files.new_id()))
    world.stop()
    if not stops:
        shutil.rmtree(store)
        before.rename(store)
    key = layout.secret_key.rename(layout.root / "key")
    for directory in (layout.box, layout.apps):
        files.remove_tree(directory)
    files.make_directory(layout.incoming)
    world.run(recover(layout, world.store, key, world.clock.utc()))
    world.start(window, rates=None)


def awake_seconds(world):
    return sum(row.awake_seconds for row in world.do(list_usage, None, None, None).items)


def act(world, action):
    done = Act(world.clock.utc(), "operator", "box", "", "127.0.0.1", action, "", "ok")
    world.run(world.box.audit.begin(world.caller.account.id, done))


def actions(world):
    return [row.action for row in world.do(list_audit, None, 10).items]


def test_a_stop_saves_the_meter_and_the_audit_log_to_the_last_second(world, instance):
    world.visit()
    world.advance(10 * MINUTE + 7)
    act(world, "deploy")
    lose_the_disk(world, stops=True)
    assert (awake_seconds(world), actions(world)) == (pytest.approx(607, abs=0.1), ["deploy"])


def test_a_bill_and_its_prices_come_back(world):
    world.add(hibernate=False)
    world.advance(HOUR)
    world.stop()
    world.start(rates=parse_rates("instance_hours.price = 3", "the sheet"))
    world.advance(HOUR)
    lose_the_disk(world, stops=True)
    world.advance(HOUR)
    assert str(world.do(bill, None, None).usd) == "6.01"


def test_a_box_that_dies_with_a_quiet_instance_awake_loses_only_minutes(world):
    world.add(hibernate=False)
    world.advance(HOUR)
    lose_the_disk(world, stops=False)
    assert HOUR - 3 * MINUTE <= awake_seconds(world) <= HOUR


def test_an_act_that_changed_nothing_is_saved_too(world):
    world.advance(HOUR)
    act(world, "pull")
    world.advance(3 * MINUTE)
    lose_the_disk(world, stops=False)
    assert actions(world) == ["pull"]


def test_a_box_at_rest_saves_nothing(world, instance):
    world.visit()
    world.advance(HOUR)
    world.jobs.ran.clear()
    world.advance(DAY / 4)
    assert "mirror" not in world.jobs.ran


def test_a_damaged_meter_is_reported_and_the_apps_come_back(world, instance):
    world.visit()
    world.advance(HOUR)
    for chunk in world.store.root.glob("meters/*/chunks/*/*"):
        chunk.write_bytes(b"rot")
    lose_the_disk(world, stops=False)
    assert "the meter and the audit log are lost" in world.take_errors()[0]
    assert world.visit() == "v1"


def test_after_a_recovery_a_wake_that_only_reads_uploads_nothing(kept):
    kept.park("a")
    lose_the_disk(kept.world, "60s", stops=True)
    before = kept.chunks, kept.snapshots
    assert kept.read() == ["a"]
    kept.sleep()
    assert (kept.chunks, kept.snapshots, kept.verify().problems) == (*before, [])
    kept.park("b")
    assert kept.snapshots[-1].epoch == 2
    lose_the_disk(kept.world, "60s", stops=True)
    assert kept.read() == ["a", "b"]


def test_a_fetched_database_whose_wal_was_saved_with_it_is_not_taken_for_rot(kept, monkeypatch):
    monkeypatch.setattr(databases, "checkpoint", lambda _path: None)
    kept.write("a")
    data.leave_in_wal(kept.db, "b")
    kept.sleep()
    lose_the_disk(kept.world, "60s", stops=True)
    assert kept.read() == ["a", "b"]
    kept.sleep()
    assert kept.verify().problems == []
