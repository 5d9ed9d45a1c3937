"""What a single box keeps of itself in the store."""

from carlos.storage.releases import RELEASES
from carlos.storage.snapshots.series import series_below


def test_a_new_instance_counts_as_stored_only_once_its_release_is(world, instance):
    world.advance(100)
    world.jobs.takes["owner_of"] = 10
    world.configure(block=["/private"])
    world.advance(3)  # the save has listed the releases, and waits for the store
    world.release(app="new")
    record = world.add("new.localhost", app="new").record
    world.run(world.box.instances.effects.records_in_store.until_included(record))
    assert record.app_id in {name.split("/")[0] for name in series_below(world.store, RELEASES)}
