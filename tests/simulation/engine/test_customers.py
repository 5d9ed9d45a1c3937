"""Many instances of one app: pins, rollouts that stop themselves, and copies that expire."""

import pytest

from carlos.cli.instances import _cells
from carlos.control.operations import (
    console,
    deleting,
    instances,
    pins,
    project_settings,
    releases,
    rollouts,
    schedules,
)
from carlos.db.journal.journal import EventKind
from carlos.model.errors import BadInput, CarlosError, Conflict, NotFound, Unavailable, WakeFailed
from carlos.model.project_file import parse_project_file
from carlos.model.times import DAY, HOUR
from tests.support import data
from tests.support.keeping import Kept


def migrating(world, version, failing_on=(), line=None):
    """Each migration writes its version as a row, and fails only after that."""
    failing = vars(world).setdefault("failing", {})
    failing[version] = failing_on

    def migrate(spec):
        data.write(world.layout.instance(spec.app.id, spec.instance.id).database, spec.version)
        return int(spec.instance.host in failing[spec.version])

    world.runtime.migrate, world.runtime.migration_takes = migrate, 1
    world.runtime.procfiles[version] = {"web": "", "release": line or f"migrate {version}"}


def deploy_only(world, version, *hosts):
    return world.do(pins.deploy, "app", world.upload(version), version, list(hosts))


def roll_back_only(world, host, version=None):
    return world.do(pins.roll_back, "app", version, [host]).answered[0]


def listed(world):
    return {row.version: row for row in world.do(releases.list_releases, "app").items}


def counts(world):
    return {version: row.instances for version, row in listed(world).items() if row.instances}


def sign_up(world, count, *, asleep=True):
    hosts = [f"c{number}.localhost" for number in range(count)]
    for host in hosts:
        world.add(host)
        world.visit(host)
    world.advance(1000 * asleep)
    return hosts


def first_goes(world, host):
    """An awake instance is the one that a deploy tries first."""
    world.visit(host)


def test_a_release_to_three_a_promotion_and_a_rollout_that_stops(make_world):
    """`make soak` does the same with 200 customers and real processes."""
    world = make_world("60s")
    world.copy_the_box_hourly()
    customers = [Kept(world, f"c{number}.localhost") for number in range(50)]
    hosts = [one.host for one in customers]
    for one in customers:
        one.write(one.host)
    world.advance(100)

    migrating(world, "v2")
    deploy_only(world, "v2", *hosts[:3])
    assert counts(world) == {"v2": 3, "v1": 47}
    assert roll_back_only(world, hosts[0]).pinned is False
    assert [world.visit(host) for host in hosts[:4]] == ["v1", "v2", "v2", "v1"]
    assert world.do(rollouts.promote, "app", "v2").unpinned == hosts[1:3]
    assert (counts(world), listed(world)["v2"].pinned) == ({"v2": 50}, [])
    world.advance(100)

    migrating(world, "v3", failing_on=hosts[4::5])
    first_goes(world, hosts[0])
    world.deploy("v3")
    served = [world.visit(host) for host in hosts]
    took = [host for host, version in zip(hosts, served, strict=True) if version == "v3"]
    assert took == [host for host in hosts[:15] if host not in hosts[4::5]]
    assert "failed on 3 of the 15 instances" in listed(world)["v3"].stopped
    assert counts(world) == {"v3": 12, "v2": 38}
    for one in customers:
        assert one.read() == [one.host, "v2", *["v3"] * (one.host in took)]


def test_a_stop_spares_awake_instances_fails_the_deploy_and_outlasts_a_restart(world):
    hosts = sign_up(world, 30, asleep=False)
    first = min(hosts, key=lambda host: world.box.declared.hosts[host].id)
    migrating(world, "v2", failing_on=set(hosts) - {first})
    with pytest.raises(CarlosError, match="the rollout of version v2 has stopped"):
        world.deploy("v2")
    assert len(world.runtime.migrations) <= 1 + 3 + 2 * 2  # and those that were under way
    told = [
        event
        for host in hosts
        for event in world.events(world.box.instances.routes[host], EventKind.TROUBLE)
        if event.data.get("news") == "rollout stopped"
    ]
    assert len(told) == 1
    world.stop()
    world.start()
    world.add("new.localhost")
    assert [host for host in (*hosts, "new.localhost") if world.visit(host) == "v2"] == [first]


@pytest.fixture
def stopped(world):
    """The first has taken v2, the next three could not start it, and two more have not tried."""
    hosts = sign_up(world, 6)
    first_goes(world, hosts[0])
    world.deploy("v2")
    world.runtime.broken = {"v2"}
    for host in hosts[1:4]:
        with pytest.raises(WakeFailed):
            world.visit(host)
    world.advance(1)
    world.runtime.broken = set()
    return hosts


def test_sleepers_that_cannot_start_stop_a_rollout_and_serve_again(world, stopped):
    assert [world.visit(host) for host in stopped] == ["v2"] + ["v1"] * 5
    assert listed(world)["v1"].current


def test_a_rollback_after_a_stop_takes_all_to_the_version_before_it(world, stopped):
    assert world.do(rollouts.roll_back, "app", None).release.version == "v1"
    assert (counts(world), listed(world)["v2"].stopped) == ({"v1": 6}, None)


def test_a_start_from_the_console_settles_a_migration_that_was_rolled_back(world):
    first, second = sign_up(world, 2)
    migrating(world, "v2", failing_on=[second])
    first_goes(world, first)
    world.deploy("v2")
    assert world.visit(second) == "v1"
    world.advance(1000)
    world.do(rollouts.roll_back, "app", None)
    assert "could not migrate" in world.why(second).trouble
    world.do(console.start, second)
    assert world.why(second).trouble is None


def test_one_instance_can_be_taken_off_a_stopped_release(world, stopped):
    assert roll_back_only(world, stopped[0]).version == "v1"


def test_a_stopped_rollout_can_be_promoted_again(world, stopped):
    world.do(rollouts.promote, "app", "v2")
    assert [world.visit(host) for host in stopped] == ["v2"] * 6


def test_a_second_stop_leaves_each_instance_on_what_it_has_migrated_to(world, stopped):
    world.advance(1000)
    migrating(world, "v3", failing_on=stopped[1:4])
    first_goes(world, stopped[5])
    world.deploy("v3")
    for host in stopped[1:4]:
        world.visit(host)
    world.advance(1)
    assert [world.visit(host) for host in stopped] == ["v2", "v1", "v1", "v1", "v1", "v3"]


def test_a_few_failures_among_many_do_not_stop_a_rollout(world):
    hosts = sign_up(world, 64)
    migrating(world, "v2", failing_on=hosts[-3:])
    world.release("v2")
    assert [world.visit(host) for host in hosts] == ["v2"] * 61 + ["v1"] * 3
    world.advance(1)
    assert (listed(world)["v2"].current, counts(world)) == (True, {"v2": 61, "v1": 3})


def test_failures_that_are_not_the_releases_do_not_stop_it(world):
    hosts = sign_up(world, 4)
    world.release("v2")

    async def store_is_down(spec):
        raise Unavailable("the store is down")

    world.runtime.prepare = store_is_down
    for host in hosts:
        with pytest.raises(WakeFailed):
            world.visit(host)
    world.advance(1)
    assert listed(world)["v2"].current


def test_a_pin_outlasts_deploys_pruning_and_a_restart(world):
    pinned, other = sign_up(world, 2)
    deploy_only(world, "v2", pinned)
    for number in range(3, 12):
        assert world.deploy(f"v{number}").pinned == {pinned: "v2"}
    world.stop()
    world.start()
    assert (world.visit(pinned), world.visit(other)) == ("v2", "v11")
    assert (world.deploy("v2").pinned, counts(world)) == ({}, {"v2": 2})


def test_a_pin_runs_the_migrations_that_a_sleeper_missed_and_so_does_its_end(make_world):
    world = make_world("60s")
    sleeper, other = Kept(world, "sleeper.localhost"), Kept(world, "other.localhost")
    sleeper.park("a")
    other.write("a")
    for version in ("v2", "v3", "v4", "v5"):
        migrating(world, version)
    world.deploy("v2")
    deploy_only(world, "v3", sleeper.host)
    world.deploy("v4")
    world.deploy("v5")
    assert sleeper.read() == ["a", "v2", "v3"]
    roll_back_only(world, sleeper.host)
    assert (sleeper.read(), other.read()) == (
        ["a", "v2", "v3", "v4", "v5"],
        ["a", "v2", "v4", "v5"],
    )


def test_only_stops_at_the_first_failure_and_pins_nothing_there(world):
    hosts = sign_up(world, 3)
    migrating(world, "v2", failing_on=hosts[1:2])
    with pytest.raises(WakeFailed, match=f"{hosts[1]}: .*changed before it: {hosts[0]}$"):
        deploy_only(world, "v2", *hosts)
    assert listed(world)["v2"].pinned == hosts[:1]
    assert [world.visit(host) for host in hosts] == ["v2", "v1", "v1"]
    with pytest.raises(NotFound):
        deploy_only(world, "v3", hosts[0], "nobody.localhost")
    assert "v3" not in listed(world)


def test_a_rollback_of_an_unpinned_instance_pins_it_to_the_earlier_version(world):
    one, other = sign_up(world, 2)
    world.deploy("v2")
    row = roll_back_only(world, one)
    assert (row.version, row.pinned, world.visit(other)) == ("v1", True, "v2")
    assert roll_back_only(world, one, "v2").pinned is False


def test_a_preview_keeps_its_pin_is_renewed_and_expires_with_its_data(kept):
    world, host, copy = kept.world, "pr-1.localhost", {"from": kept.host, "expires": "1d"}
    world.copy_the_box_hourly()
    kept.park("a")
    root = world.add(host, **copy).data.paths.root
    deploy_only(world, "branch", host)
    world.do(releases.ship, "app", world.upload("v2"), "v2")
    assert world.do(rollouts.promote, "app", "v2").pinned == {host: "branch"}
    world.advance(HOUR)
    world.add(host, **copy)
    expiry = world.now + DAY
    world.stop()
    world.start("60s")
    world.advance_to(expiry - 60)
    assert (world.visit(host), root.exists()) == ("branch", True)
    world.advance(120)
    with pytest.raises(NotFound):
        world.do(instances.show_instance, host)
    assert (root.exists(), world.do(deleting.list_kept).items) == (False, [])
    assert kept.read() == ["a"]


def test_only_a_copy_that_was_made_to_expire_can(kept):
    kept.park("a")
    with pytest.raises(BadInput, match="needs --from"):
        kept.world.add("new.localhost", expires="1d")
    kept.world.add("copy.localhost", **{"from": kept.host})
    with pytest.raises(Conflict, match="made without --expires"):
        kept.world.add("copy.localhost", **{"from": kept.host, "expires": "1d"})


def test_a_schedule_that_only_a_pinned_release_has_can_be_run_and_paused(world, monkeypatch):
    async def with_a_schedule(*_):
        return parse_project_file('[schedules.job]\npath = "/tick"\nevery = "1d"')

    pinned, other = sign_up(world, 2)
    with monkeypatch.context() as patch:
        patch.setattr(project_settings, "read", with_a_schedule)
        deploy_only(world, "v2", pinned)
    assert world.do(schedules.request_run, "app", "job", None).items == [pinned]
    with pytest.raises(Conflict, match="runs a release that lacks job"):
        world.do(schedules.request_run, "app", "job", other)
    with pytest.raises(Conflict, match="only some instances run"):
        world.do(schedules.remove_schedule, "app", "job")
    world.advance(10)

    world.do(schedules.set_paused, "app", "job", paused=True)
    world.deploy("v3")
    world.advance(2 * DAY)
    assert (len(world.tick_times), world.timers()["job"].paused) == (1, True)
    world.do(schedules.set_paused, "app", "job", paused=False)
    world.advance(DAY)
    assert len(world.tick_times) == 2


def test_a_failed_start_shows_in_the_list_and_in_why_after_a_restart_of_the_box(world):
    (host,) = sign_up(world, 1)
    world.runtime.broken = {"v1"}
    with pytest.raises(WakeFailed):
        world.visit(host)
    world.advance(1)
    world.stop()
    world.start()
    assert world.why(host).trouble.startswith("its last start failed: ")
    row = world.do(instances.show_instance, host).model_dump(mode="json")
    assert _cells(row)[-1] == world.why(host).trouble


def test_a_migration_that_no_request_waits_for_holds_a_reload_back(world):
    sign_up(world, 1, asleep=False)
    migrating(world, "v2")
    world.runtime.migration_takes = 20
    world.release("v2")
    world.advance(10)
    assert world.box.instances.background_work()
    world.advance(20)
    assert not world.box.instances.background_work()
