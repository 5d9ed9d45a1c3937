import pytest

from carlos.control.operations import data as operations
from carlos.db.catalog import keys
from carlos.model.errors import CarlosError, Unavailable
from tests.simulation.history import History
from tests.support import data
from tests.support.keeping import Kept, store_down


def test_a_failed_fetch_leaves_no_problem_once_the_store_is_back(make_world):
    kept = Kept(make_world("60s", disk_budget=0))
    kept.park("a")
    assert not kept.db.exists()
    with store_down(kept.world), pytest.raises(CarlosError):
        kept.read()
    kept.world.advance(3600)
    assert kept.row.data_problems == []


def test_an_import_that_is_refused_has_not_replaced_the_data(kept, monkeypatch):
    world = kept.world
    kept.park("old")
    catalog, key = world.box.catalog, keys.data(kept.record.id)
    commit, failed = catalog.commit, []

    async def fail_once_on_the_new_epoch(**changes):
        status = changes.get("puts", {}).get(key)
        if status and status.epoch == 2 and not failed:
            failed.append(status)
            raise Unavailable("etcd does not answer")
        return await commit(**changes)

    monkeypatch.setattr(catalog, "commit", fail_once_on_the_new_epoch)
    data.write(upload := world.layout.incoming / "upload", "imported")
    try:
        kept.do(operations.import_data, upload, is_archive=False)
        expected = ["imported"]
    except CarlosError:
        expected = ["old"]
    world.advance(60)
    assert kept.read() == expected


def test_a_promote_just_after_a_deploys_commit_leaves_nobody_waiting():
    History(4181).run()
