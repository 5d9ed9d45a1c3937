"""Deletions, as the other boxes of a fleet would see and meet them."""

from types import SimpleNamespace

import pytest

from carlos.control.operations import deleting
from carlos.db.catalog import keys
from carlos.model.fleet import Owner
from tests.support.keeping import Kept


@pytest.mark.parametrize("is_kept_first", [False, True])
def test_an_instance_has_its_owner_for_as_long_as_it_is_declared(kept, is_kept_first, monkeypatch):
    world, record, owner = kept.world, kept.record, keys.owner(kept.record.id)
    kept.park("a")
    world.stop()
    world.edit_catalog({owner: Owner(box="a", disk="d", epoch=1)})
    world.start("60s")
    catalog = world.box.catalog
    commit, declared_and_owned = catalog.commit, set()

    async def commit_and_look(*arguments, **options):
        revision = await commit(*arguments, **options)
        declared = await catalog.get(keys.instance(record.app_id, record.id))
        declared_and_owned.add((bool(declared), bool(await catalog.get(owner))))
        return revision

    monkeypatch.setattr(catalog, "commit", commit_and_look)
    world.do(deleting.delete_instance, "app", kept.host, purge=not is_kept_first)
    if is_kept_first:
        assert world.run(catalog.get(owner))
        kept.do(deleting.purge_kept)
    world.advance(1)
    assert declared_and_owned - {(False, True)} == {(True, True), (False, False)}


def test_an_instance_taken_over_during_its_apps_deletion_is_no_failure(kept):
    world, newcomer = kept.world, Kept(kept.world, "newcomer.localhost")
    held = {kept.record.id}
    world.engine._remover._instances = SimpleNamespace(
        is_own=held.__contains__, delete=world.box.instances.delete
    )
    kept.park("a")
    kept.read()
    newcomer.write("a")
    world.runtime.stop_takes, world.jobs.takes = 2, {"capture": 10}
    deletion = world.spawn(deleting.delete_app(world.box, world.caller, "app", purge=False))
    world.advance(1)
    held.add(newcomer.record.id)
    world.run(deletion)
    assert world.run(world.box.catalog.get(keys.app(kept.record.app_id))) is None
