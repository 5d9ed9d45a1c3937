"""Swaps by hold, migrations, rollback, restart and pruning."""

import asyncio
import json

import pytest

from carlos.control.operations import data as data_operations
from carlos.control.operations import deleting, releases, rollouts
from carlos.model.errors import Conflict, WakeFailed
from carlos.model.lifecycle import COMMAND
from tests.support import data
from tests.support.fake_runtime import answering
from tests.support.keeping import Kept


def with_migrations(world, *versions, failing_on=()):
    def migrate(spec):
        paths = world.layout.instance(spec.app.id, spec.instance.id)
        data.write(paths.database, spec.version)
        return int(spec.instance.host in failing_on)

    world.runtime.migrate = migrate
    world.runtime.procfiles |= {version: {"web": "", "release": "migrate"} for version in versions}


def crash_starts(world, is_bad):
    start = world.runtime.start_server

    def breaking(spec, **how):
        server = start(spec, **how)
        if is_bad(spec):
            world.loop.call_later(1, server.crash)
        return server

    world.runtime.start_server, world.runtime.start_takes = breaking, 5


def roll_back(world):
    return world.do(rollouts.roll_back, "app", None).release.version


def test_hold_waits_for_the_tick_stops_first_holds_requests_and_does_not_stamp(world, instance):
    world.configure(swap="hold")
    world.runtime.handler = answering(200, after=100)
    world.schedule(cron="1 0 * * *")
    world.advance_to(70)
    world.runtime.stop_takes, world.runtime.start_takes = 2, 3
    world.release("v2")
    world.advance_to(161)
    assert world.runtime.ticks[0].finished
    stay = world.run(instance.enter(COMMAND, "run"))
    assert (stay.version, world.now) == (b"v2", pytest.approx(165))
    stay.leave()
    world.advance_to(2000)
    assert world.lifetimes == [(60, 162), (162, 962)]


@pytest.mark.parametrize("change", ["release", "variable"])
def test_after_a_failed_hold_those_who_waited_get_what_ran_before(world, instance, change):
    world.configure(swap="hold")
    world.visit()
    crash_starts(world, lambda spec: spec.version == "v2" or spec.app.env)
    visit = world.spawn(later(3, world.box.instances.visit(instance.record.host, b"/", b"")))
    with pytest.raises(WakeFailed, match="before it was ready"):
        world.deploy("v2") if change == "release" else world.set_env(BAD="1")
    world.run(visit).leave()
    world.advance(600)
    assert (world.visit(), len(world.runtime.servers)) == ("v1", 3)
    assert "before it was ready" in world.why().trouble


async def later(seconds, work):
    await asyncio.sleep(seconds)
    return await work


def test_a_migration_runs_once_for_each_instance_and_wakes_no_sleeper(kept):
    world = kept.world
    sleepers = [world.add(f"s{number}.localhost") for number in range(20)]
    with_migrations(world, "v2", "v3")
    kept.write("a")
    world.deploy("v2")
    assert (len(world.runtime.migrations), kept.occasions) == (1, ["before-migration"])
    assert all(sleeper.state.is_down for sleeper in sleepers)
    assert world.visit("s7.localhost") == "v2"
    world.stop()
    world.start("60s")
    world.deploy("v3")
    assert roll_back(world) == "v2"
    world.do(rollouts.restart, "app", None)
    assert kept.read()[:2] == ["a", "v2"]
    assert max(kept.read().count(version) for version in ("v2", "v3")) == 1


def test_a_restored_snapshot_is_migrated_again(kept):
    with_migrations(kept.world, "v2")
    kept.park("a")
    kept.world.deploy("v2")
    kept.park("b")
    newest = kept.snapshots[-1].id
    kept.restore(1)
    assert kept.read() == ["a", "v2"]
    kept.restore(newest)
    assert kept.read() == ["a", "v2", "b"]


@pytest.mark.parametrize("fault", ["fails", "hangs", "app does not start"])
def test_a_deploy_whose_migration_comes_to_nothing_puts_the_data_back(kept, fault):
    world = kept.world
    with_migrations(world, "v2", failing_on=[kept.host] * (fault == "fails"))
    world.runtime.migration_takes = 3600 * (fault == "hangs")
    world.runtime.broken = {"v2"} if fault == "app does not start" else set()
    kept.write("a")
    world.store.root.rename(world.store.root.with_name("down"))
    with pytest.raises(WakeFailed, match="stays on version v1"):
        world.deploy("v2")
    assert (world.visit(), kept.read()) == ("v1", ["a"])
    assert kept.row.reason.startswith("version v2")


def test_a_sleeper_whose_migration_fails_stays_on_its_version_until_asked_again(kept):
    world = kept.world
    first = Kept(world, "first.localhost")
    with_migrations(world, "v2", failing_on=[kept.host])
    kept.park("a")
    first.write("x")
    world.deploy("v2")
    for _ in range(2):
        assert (world.visit(), kept.read(), len(world.runtime.migrations)) == ("v1", ["a"], 2)
        assert "its release: line exited with status 1" in kept.row.reason
        world.stop()
        world.start("60s")
    with_migrations(world)
    world.do(rollouts.restart, "app", kept.host)
    assert (world.visit(), kept.read(), kept.row.reason) == ("v2", ["a", "v2"], None)


def test_a_migration_that_a_shutdown_interrupts_is_undone(kept):
    world = kept.world
    with_migrations(world, "v2")
    kept.park("a")
    world.release("v2")
    world.runtime.migration_takes = 500
    visit = world.spawn(world.box.instances.visit(kept.host, b"/", b""))
    world.advance(400)
    world.stop()
    assert visit.exception()
    world.start("60s")
    assert (world.visit(), kept.read()) == ("v1", ["a"])
    assert "was interrupted" in kept.row.reason
    assert "online" not in kept.occasions


def test_rollbacks_go_further_back_each_time(world, instance):
    for version in ("v2", "v3"):
        world.deploy(version)
    assert [roll_back(world), roll_back(world), world.visit()] == ["v2", "v1", "v1"]
    with pytest.raises(Conflict, match="no earlier version"):
        roll_back(world)


def test_pruning_spares_what_a_rollback_or_a_sleeper_could_need(world):
    world.add("sleeper.localhost")
    world.visit("sleeper.localhost")
    world.advance(1000)
    world.add()
    world.visit()
    for number in range(2, 12):
        world.deploy(f"v{number}")
    left = [row.version for row in world.do(releases.list_releases, "app").items]
    assert left == ["v11", "v10", "v9", "v8", "v7", "v6", "v1"]
    world.advance(5)
    for root in (world.layout.root / "apps/", world.store.root / "releases"):
        assert len([*root.glob("*/releases/*"), *root.glob("*/*/snapshots")]) == 7


def test_a_change_of_variables_or_a_restart_replaces_only_awake_processes(world, instance):
    world.add("sleeper.localhost")
    world.visit()
    assert world.set_env(A="1").restarted == ["app.localhost"]
    world.set_env(A="1")
    world.do(rollouts.restart, "app", None)
    assert [server.spec.app.env for server in world.runtime.servers] == [{}, *[{"A": "1"}] * 2]


def test_an_always_on_instance_takes_a_release_with_a_migration(world):
    world.add(hibernate=False)
    with_migrations(world, "v2")
    world.advance(2000)
    world.release("v2")
    world.advance(2000)
    assert [server.version for server in world.runtime.running()] == ["v2"]


def start_deploy(world, version):
    options = {"version": version, "host": None, "create_instance": True}
    upload = world.upload(version)
    return world.spawn(rollouts.deploy(world.box, world.caller, "app", upload, **options))


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("after", [1, 15], ids=["while it stops", "while it migrates"])
def test_a_restore_and_a_migrating_deploy_both_finish(kept, after, fails):
    world = kept.world
    with_migrations(world, "v2", failing_on=[kept.host] * fails)
    kept.park("a")
    kept.write("b")
    world.runtime.stop_takes = world.runtime.migration_takes = 10
    deploying = start_deploy(world, "v2")
    world.advance(after)
    settings = data_operations.RestoreSettings(snapshot=1)
    world.run(data_operations.restore_snapshot(world.box, world.caller, kept.host, settings), 600)
    world.advance(100)
    assert bool(deploying.exception()) == fails
    assert kept.read() == (["a"] if fails else ["a", "v2"])


def test_a_rollback_runs_the_bad_migration_nowhere_new(kept):
    world = kept.world
    sleepers = [Kept(world, f"s{number}.localhost") for number in range(6)]
    for sleeper in sleepers:
        sleeper.write("a")
    kept.sleep()
    with_migrations(world, "v2")
    kept.write("a")
    world.deploy("v2")
    world.do(deleting.delete_instance, "app", kept.host, purge=True)
    assert roll_back(world) == "v1"
    assert [sleeper.read() for sleeper in sleepers] == [["a"]] * 6


@pytest.mark.parametrize("turns", range(0, 40, 2))
def test_however_a_deploy_is_cut_short_the_version_fits_the_data(kept, turns):
    world = kept.world
    with_migrations(world, "v2")
    kept.write("a")
    world.runtime.migration_takes = 10
    deploying = start_deploy(world, "v2")
    world.advance(10)
    for _ in range(turns):
        world.advance(0)
    deploying.cancel()
    world.advance(20)
    assert (world.visit(), kept.read()) in [("v1", ["a"]), ("v2", ["a", "v2"])]


def test_a_fallback_to_migrated_data_leaves_nothing_to_undo(kept):
    world = kept.world
    with_migrations(world, "v2")
    kept.park("a")
    world.deploy("v2")
    kept.sleep()
    label = json.loads(kept.paths.label.read_text())
    kept.paths.label.write_text(json.dumps(label | {"about": {}}))
    data.wreck(kept.db)
    kept.park("b")
    assert kept.read() == ["a", "v2", "b"]


def test_ticks_that_always_overlap_do_not_put_off_a_hold(world, instance):
    world.configure(swap="hold")
    world.runtime.handler = answering(200, after=110)
    world.schedule("even", cron="*/2 * * * *")
    world.schedule("odd", cron="1-59/2 * * * *")
    world.advance(300)
    world.run(start_deploy(world, "v2"), within=120)
    world.runtime.handler = answering(200)
    world.advance(300)
    assert all(tick.finished for tick in world.runtime.ticks)


def test_an_instance_that_could_not_overlap_wakes_on_its_old_version(world, instance):
    world.visit()
    world.runtime.broken = {"v2"}
    world.release("v2")
    world.advance(2000)
    assert (instance.state.is_down, world.visit()) == (True, "v1")
    assert "version v2" in world.why().trouble


def test_a_bad_variable_does_not_take_down_an_instance_that_is_set_back(kept):
    world = kept.world
    with_migrations(world, "v2", failing_on=[kept.host])
    kept.write("a")
    world.release("v2")
    world.advance(5)
    crash_starts(world, lambda spec: spec.app.env)
    with pytest.raises(WakeFailed):
        world.set_env(BAD="1")
    assert (world.visit(), world.runtime.running()[0].spec.app.env) == ("v1", {})


def test_a_deploy_that_is_tried_again_is_saved_again(kept):
    kept.write("a")
    kept.world.runtime.broken = {"v2"}
    with pytest.raises(WakeFailed):
        kept.world.deploy("v2")
    kept.write("b")
    kept.world.runtime.broken = set()
    kept.world.deploy("v2")
    kept.world.advance(1)
    assert kept.occasions == ["before-release"] * 2
