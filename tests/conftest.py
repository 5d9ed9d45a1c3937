import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.box import Box

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skip: {report.longrepr}"
    return report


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
        assert "Traceback" not in box.log
