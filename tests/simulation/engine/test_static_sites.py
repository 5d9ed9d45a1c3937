"""An instance whose release is a static site, and its changes to and from one."""

import asyncio

import pytest

from carlos.control.operations import forecasts, instances, releases, rollouts, schedules
from carlos.db.catalog import keys
from carlos.db.journal.journal import EventKind
from carlos.model.errors import CarlosError, Conflict, NoProcess, Unavailable, WakeFailed
from carlos.model.records import Plan
from carlos.model.times import HOUR
from tests.simulation.engine.test_swaps import with_migrations
from tests.support.world import HOST


@pytest.fixture
def builds(world):
    """The versions that have been provided. Each takes 5 s, and fails if it is broken."""
    provided = []

    async def provide(app, release):
        await asyncio.sleep(5)
        provided.append(release.version)
        if release.version in world.runtime.broken:
            raise CarlosError("npm is missing")

    world.runtime.provide = provide
    return provided


def ship_files(world, version, procfile):
    world.do(releases.ship, "app", world.upload(version), version)
    (release,) = (one for one in world.box.declared.releases.values() if one.version == version)
    release = release.but(procfile=procfile, plan=Plan(static={"/": "."}))
    world.run(world.box.catalog.commit(puts={keys.release(release.app_id, release.id): release}))


def change_to(world, version, procfile=None):
    if procfile is not None:
        ship_files(world, version, procfile)
    return world.do(rollouts.roll_back, "app", version)


def shown(world, host=HOST):
    files = world.box.instances.files(host)
    return files and files.release.version


def test_nothing_wakes_a_site_and_only_its_responses_are_metered(world, builds):
    instance = world.add()
    world.schedule(every="5m")
    world.set_once(instance, "late", 600)
    assert [row.static for row in change_to(world, "site", {}).answered] == [True]
    world.add(hibernate=False)
    world.add("other.localhost", wait=True)
    world.set_env(A="b")
    world.configure(health="/up")
    world.do(rollouts.restart, "app", None)
    world.box.instances.files(HOST).count(1000)
    world.advance(HOUR)

    assert (world.runtime.servers, world.events(instance, EventKind.WOKE)) == ([], [])
    assert "it is a static site" in world.events(instance, EventKind.TICK)[0].data["detail"]
    assert "job" not in world.timers()
    assert "it is a static site" in world.why().words
    assert world.do(forecasts.forecast_app, "app", None).awake_share == 0
    with pytest.raises(Conflict, match="static site"):
        world.do(schedules.request_run, "app", "job", None)
    used = world.run(world.box.meter.usage([instance.record.app_id], 0, 2**32))[instance.record.id]
    assert (used.awake_seconds, used.wakes, used.requests, used.egress_bytes) == (0, 0, 1, 1000)

    change_to(world, "v1")
    world.advance(HOUR)
    assert (shown(world), len(world.runtime.running()), "job" in world.timers()) == (None, 1, True)


def test_an_app_that_becomes_a_site_finishes_its_requests_and_stops(world, instance, builds):
    waking = world.add("waking.localhost")
    stay = world.enter()
    world.runtime.start_takes = 20
    waiting = world.spawn(world.box.instances.visit("waking.localhost", b"/", b""))
    change_to(world, "site", {})
    assert (shown(world), len(world.runtime.running())) == ("site", 1)
    assert isinstance(waiting.exception(), NoProcess)
    stay.leave()
    world.advance(1)
    assert (instance.state.process, waking.state.process) == ("asleep", "asleep")
    assert not world.runtime.running() + world.runtime.running("waking.localhost")


@pytest.mark.parametrize("migrates", [False, True])
def test_a_site_serves_until_the_app_that_replaces_it_has_answered(
    world, instance, builds, migrates
):
    change_to(world, "site", {})
    if migrates:
        with_migrations(world, "bad", "good")
    world.runtime.broken.add("bad")
    with pytest.raises(WakeFailed):
        world.deploy("bad")
    world.advance(60)
    assert (shown(world), instance.state.process, world.runtime.running()) == ("site", "asleep", [])

    world.runtime.start_takes = 10
    options = {"version": "good", "host": None, "create_instance": True}
    deploy = rollouts.deploy(world.box, world.caller, "app", world.upload("good"), **options)
    deploying = world.spawn(deploy)
    world.advance(5)
    assert (shown(world), instance.state.process) == ("site", "waking")
    world.run(deploying)
    assert (shown(world), world.visit()) == (None, "good")


def test_an_instance_that_cannot_migrate_goes_back_to_the_site(world, instance, builds):
    change_to(world, "site", {})
    with_migrations(world, "v2", failing_on=[HOST])
    world.release("v2")
    with pytest.raises(NoProcess):
        world.visit()
    assert shown(world) == "site"
    assert "could not migrate" in world.do(instances.show_instance, HOST).reason


def test_an_apps_files_are_those_of_the_process_that_serves(world, instance, builds):
    change_to(world, "v2", {"web": ""})
    ship_files(world, "v3", {"web": ""})
    world.runtime.start_takes = 10
    world.do(releases.promote, "app", "v3")
    world.advance(5)
    assert (shown(world), world.visit()) == ("v2", "v2")
    world.advance(10)
    assert (shown(world), world.visit()) == ("v3", "v3")


def test_visitors_share_a_missing_build_and_a_failed_one_backs_off(world, instance, builds):
    ship_files(world, "site", {})
    world.do(releases.promote, "app", "site")
    files = world.box.instances.files(HOST)
    world.runtime.broken.add("site")
    for _ in range(3):
        with pytest.raises(Unavailable):
            world.run(files.root())
    assert (builds, "npm is missing" in world.why().trouble) == (["site"], True)

    world.runtime.broken.clear()
    world.advance(1)
    visitors = [world.spawn(files.root()) for _ in range(3)]
    assert len({world.run(visitor) for visitor in visitors}) == 1
    assert (builds, world.why().trouble) == (["site", "site"], None)
