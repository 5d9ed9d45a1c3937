import asyncio

import pytest

from carlos.control.context import find_app
from carlos.control.operations import deleting, instances
from carlos.control.operations.settings import AppSettings, set_app
from carlos.db.catalog import keys
from carlos.model.errors import CarlosError
from carlos.model.records import Schedule


@pytest.mark.parametrize("head_start", range(0, 60, 3))
def test_a_creation_that_races_the_apps_deletion_ends(world, head_start):
    async def race():
        settings = instances.InstanceSettings()
        creating = asyncio.create_task(
            instances.create_instance(world.box, world.caller, "app", "new.example", settings)
        )
        for _ in range(head_start):
            await asyncio.sleep(0)
        await deleting.delete_app(world.box, world.caller, "app", purge=True)
        return await asyncio.gather(creating, return_exceptions=True)

    [outcome] = world.run(race())
    assert isinstance(outcome, CarlosError | instances.InstanceRow)
    assert world.run(world.box.catalog.get(keys.host_name("new.example"))) is None


def rewrite_while_stopped(world, name, **changes):
    """As if the box had died between storing a declaration and acting on it."""
    app = world.do(find_app, name)
    world.stop()
    world.edit_catalog({app.key: app.record.but(**changes)})
    world.start()


def test_a_schedule_removed_just_before_a_crash_does_not_fire(world, instance):
    world.schedule(cron="1 * * * *")
    world.wall_offset += 100
    rewrite_while_stopped(world, "app", schedules={})
    world.advance(100)
    assert world.runtime.ticks == []


def test_one_apps_broken_timers_stop_no_others(world, instance):
    world.schedule(cron="1 * * * *")
    world.release(app="other")
    world.add("other.localhost", "other")
    lost_zone = Schedule(path="/", cron="* * * * *", tz="Gone/Away")
    rewrite_while_stopped(world, "other", schedules={"job": lost_zone})
    world.advance_to(70)
    assert world.tick_times == [60]
    with pytest.raises(CarlosError, match=r"not carried out: other.localhost"):
        world.do(set_app, "other", AppSettings(sidecar=True))
    assert all("cannot set its timers" in error for error in world.take_errors())
