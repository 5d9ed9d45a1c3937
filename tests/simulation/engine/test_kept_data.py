"""What is kept of a deleted instance can be listed, pulled, brought back and destroyed."""

import pytest

from carlos.control.operations import apps, deleting, instances
from carlos.model.errors import Conflict, NotFound
from tests.support import data
from tests.support.keeping import Kept
from tests.support.world import HOST


@pytest.fixture
def world(make_world):
    return make_world("1m")


def deleted_with(world, value, host=HOST):
    kept = Kept(world, host)
    kept.park(value)
    world.do(deleting.delete_instance, "app", host, purge=False)
    return kept


def listed(world):
    return [(row.host, row.app) for row in world.do(deleting.list_kept).items]


def is_gone(kept):
    kept.world.advance(5)
    return not kept.paths.root.exists() and not any(kept.in_store.glob("*/*"))


def test_a_purge_takes_every_earlier_copy_at_the_host_and_no_other(world):
    first, other = deleted_with(world, "first"), deleted_with(world, "other", "other.localhost")
    second = Kept(world)
    second.park("second")
    world.do(deleting.delete_instance, "app", HOST, purge=True)
    assert is_gone(first)
    assert is_gone(second)
    assert listed(world) == [("other.localhost", "app")]
    assert data.read(other.db) == ["other"]


@pytest.mark.parametrize("is_deployed_again", [False, True])
def test_an_apps_purge_takes_what_an_earlier_app_of_its_name_left(world, is_deployed_again):
    kept = Kept(world)
    kept.park("first")
    world.do(deleting.delete_app, "app", purge=False)
    if is_deployed_again:
        world.release()
    world.do(deleting.delete_app, "app", purge=True)
    assert is_gone(kept)
    assert listed(world) == []


@pytest.mark.parametrize("restarts", [False, True])
def test_kept_data_is_pulled_and_comes_back_with_its_variables(world, restarts):
    world.add(env={"PLAN": "gold"})
    kept = deleted_with(world, "mine")
    if restarts:
        world.stop()
        world.start("1m")

    async def pull(box, caller):
        async with deleting.pulled(box, caller, HOST, None, None, as_archive=False) as pulled:
            return data.read(pulled.path)

    assert world.do(pull) == ["mine"]
    world.do(deleting.undelete, HOST, None, None)
    assert kept.read() == ["mine"]
    assert world.runtime.servers[-1].spec.instance.env == {"PLAN": "gold"}
    assert (listed(world), kept.notices) == ([], [])


def test_it_comes_back_into_an_app_that_was_deployed_again(world):
    Kept(world).park("mine")
    world.do(deleting.delete_app, "app", purge=False)
    with pytest.raises(NotFound, match="deploy it with --no-instance"):
        world.do(deleting.undelete, HOST, None, None)
    world.release()
    world.do(deleting.undelete, HOST, None, None)
    kept = Kept(world)
    assert (kept.read(), kept.notices) == (["mine"], [])
    assert world.do(apps.list_apps, "", 10).items[0].instances == 1


def test_it_never_guesses_between_copies_or_replaces_a_new_instance(world):
    first = deleted_with(world, "first")
    deleted_with(world, "second")
    with pytest.raises(Conflict, match=f"--id.*{first.instance.record.id}"):
        world.do(deleting.undelete, HOST, None, None)
    world.add()
    with pytest.raises(Conflict, match="there is a new instance"):
        world.do(deleting.undelete, HOST, None, first.instance.record.id)
    world.do(deleting.delete_instance, "app", HOST, purge=False)
    world.do(deleting.undelete, HOST, None, first.instance.record.id)
    assert world.do(instances.show_instance, HOST).id == first.instance.record.id
    assert first.read() == ["first"]
