"""What a single box keeps of itself in the store."""

from contextlib import closing

from carlos.base import files
from carlos.db.catalog import keys
from carlos.db.catalog.interface import list_all
from carlos.db.catalog.sqlite import SqliteCatalog
from carlos.storage.box_files import BOX_SERIES
from carlos.storage.releases import RELEASES
from carlos.storage.snapshots.restore import restore_newest
from carlos.storage.snapshots.series import Series, series_below


def test_a_new_instance_counts_as_stored_only_once_its_release_is(world, instance):
    world.advance(100)
    world.jobs.takes["owner_of"] = 10
    world.configure(block=["/private"])
    world.advance(3)  # the save has listed the releases, and waits for the store
    world.release(app="new")
    record = world.add("new.localhost", app="new").record
    world.run(world.box.instances.effects.records_in_store.until_included(record))
    assert record.app_id in {name.split("/")[0] for name in series_below(world.store, RELEASES)}


def test_a_write_after_a_deploy_counts_only_once_the_store_has_that_release(world, instance):
    world.advance(100)
    world.jobs.takes["mirror"] = 5
    world.release("v2")
    world.run(world.box.instances.effects.records_in_store.until_included(instance.record))
    assert instance.declared.version == "v2"
    assert stored_releases(world) == series_below(world.store, RELEASES)
    assert f"{instance.record.app_id}/{instance.declared.release.id}" in stored_releases(world)


def test_a_release_that_comes_during_an_upload_is_stored_before_the_catalog(world, instance):
    world.advance(100)
    world.jobs.takes["mirror"] = 5
    world.release("v2")
    world.advance(3)
    world.release("v3")
    for _ in range(30):
        world.advance(1)
        assert stored_releases(world) <= series_below(world.store, RELEASES)
    assert len(stored_releases(world)) == 3


def stored_releases(world):
    """Those that the catalog in the store names."""
    restore_newest(Series(world.store, BOX_SERIES), box := world.layout.incoming / files.new_id())
    with closing(SqliteCatalog(box / "catalog.db")) as catalog:
        entries = world.run(list_all(catalog, keys.RELEASES)).entries
    return {entry.key.removeprefix(keys.RELEASES) for entry in entries}


def test_a_write_waits_for_no_job_that_a_busy_machine_starves(world, instance):
    world.stop()
    world.jobs.unimportant_ones_wait = 50
    world.start()
    records = world.box.instances.effects.records_in_store
    began = world.now
    world.run(records.until_included(instance.record))
    world.advance(1)  # the meter's save has begun
    world.run(records.until_included(world.add("other.localhost").record))
    assert world.now - began < 2
