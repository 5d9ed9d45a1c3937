"""Which replica a recovery lays over the newest snapshot."""

import pytest

from carlos.control.operations.data import back_up
from carlos.db.catalog import keys
from carlos.db.catalog.interface import load
from carlos.model.records import DataStatus, Replica
from carlos.storage.recovery import recover_fleet
from carlos.storage.snapshots.series import Series

NAME = f"{1:06}_{0:015}"


def ship(kept, after, name=NAME):
    series = Series.of_instance(kept.world.store, kept.record.id)
    note = Replica(name=name, after=after).model_dump_json().encode()
    series.store.put(f"{series.prefix}/replicas/{name}/replica.json", note)


def recovered_replica(kept, now):
    world, catalog = kept.world, kept.world.box.catalog
    world.run(recover_fleet(world.store, now, catalog))
    return world.run(load(catalog, keys.data(kept.record.id), DataStatus)).record.replica


def test_a_repeated_recovery_keeps_the_replica_as_the_first_found_it(kept):
    kept.park("a")
    ship(kept, after=1)
    assert recovered_replica(kept, 100) == Replica(name=NAME, after=1, until=100)
    assert recovered_replica(kept, 200) == Replica(name=NAME, after=1, until=100)


def test_a_park_by_an_earlier_owner_does_not_outdate_a_replica(kept):
    ship(kept, after=0, name=(later := f"{2:06}_{0:015}"))
    kept.park("a")
    assert recovered_replica(kept, 100).name == later


@pytest.mark.parametrize(("has_parked", "is_used"), [(False, True), (True, False)])
def test_a_replica_outlives_a_backup_but_not_the_park_that_ends_its_wake(kept, has_parked, is_used):
    kept.write("a")
    ship(kept, after=0)
    kept.do(back_up)
    if has_parked:
        kept.park("b")
    assert bool(recovered_replica(kept, 100)) == is_used
