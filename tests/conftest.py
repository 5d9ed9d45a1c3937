import gc
import os
from collections import defaultdict
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from tests.support import box as box_support
from tests.support.box import Box
from tests.support.fleet import Fleet
from tests.support.minio import Minio
from tests.support.preloaded import Preloaded

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(20_000)  # at the default, simulations spend much of their time on collections


def pytest_collection_modifyitems(config, items):
    """In a parallel run, spread each folder's tests evenly, with the longest tests first.

    End-to-end tests mostly wait and simulations only compute, so a mixture keeps every core busy.
    The end is left to short tests, so that no worker finishes long after the others.
    """
    if not hasattr(config, "workerinput"):
        return
    folders, places = defaultdict(list), {}
    for item in items:
        folders[item.path.parent].append(item)
    for folder, tests in folders.items():
        share = 0.85 if "e2e" in folder.parts or folder.name == "simulation" else 1
        places |= {test: share * (number + 0.5) / len(tests) for number, test in enumerate(tests)}
    items.sort(key=lambda item: 0 if item.get_closest_marker("timeout") else places[item])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def preloaded_carlos():
    """Has boxes and commands forked from one interpreter, which starts when it is first needed."""
    box_support.preloaded = preloaded = cache(Preloaded)
    yield
    if preloaded.cache_info().currsize:
        preloaded().close()


@pytest.fixture
def start_box(tmp_path):
    """Starts real boxes on one data directory, and checks that none logged a traceback."""
    boxes = []

    def start(idle="15m", *options, **settings):
        box = Box(tmp_path, idle, *options, **settings)
        boxes.append(box)
        return box.start()

    yield start
    for box in boxes:
        box.stop()
        print(box.log)
    for box in boxes:
        assert box.expects_traceback or "Traceback" not in box.log


@pytest.fixture
def minio(tmp_path):
    server = Minio(tmp_path / "minio").start()
    yield server
    server.stop()


@pytest.fixture
def make_fleet(tmp_path):
    """Checks at the end that no box logged a traceback."""
    made = []

    def make(members=1):
        made.append(Fleet(tmp_path, members))
        return made[0]

    yield make
    for fleet in made:
        fleet.close()
        for box in fleet.started:
            print(f"--- {box.name}\n{box.log}")
        assert [box.name for box in fleet.started if "Traceback" in box.log] == []


@pytest.fixture
def fleet(make_fleet):
    return make_fleet()
