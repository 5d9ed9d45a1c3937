from pathlib import Path

import pytest

from carlos.engine import box_backup
from carlos.model.times import DAY
from tests.support.keeping import Kept
from tests.support.world import World, directory_in_memory


@pytest.fixture(autouse=True)
def meter_saves(monkeypatch):
    """Every two minutes, they would be most of the work of a test that lasts for days."""
    monkeypatch.setattr(box_backup, "METER_SAVED_EVERY", DAY, raising=False)


@pytest.fixture
def tmp_path():
    with directory_in_memory() as directory:
        yield Path(directory)


@pytest.fixture
def make_world(tmp_path):
    worlds = []

    def make(window="15m", **settings):
        worlds.append(World(tmp_path / str(len(worlds)), window, **settings))
        worlds[-1].release()
        return worlds[-1]

    yield make
    for world in worlds:
        world.close()


@pytest.fixture
def world(make_world):
    return make_world()


@pytest.fixture
def instance(world):
    return world.add()


@pytest.fixture
def kept(make_world):
    return Kept(make_world("60s"))
