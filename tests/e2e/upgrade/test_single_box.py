"""Today's code opens all that a single box of the released version stored."""

import shutil
import time

import pytest

from tests.e2e.upgrade.contents import (
    APP,
    SECOND,
    SITE,
    assert_all_can_be_used,
    assert_all_is_there,
    assert_home_is_there,
    assert_usage_and_audit_are_there,
    fill,
    set_one_shot,
    write_at_home,
)
from tests.support.released import released_command


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def contents(start_box, store):
    """What a released box held when it stopped, with a timer that comes due soon afterwards."""
    old = start_box("15m", "--store", store, command=released_command())
    contents = fill(old)
    set_one_shot(old, SITE, "soon", time.time() + 3)
    assert old.stop() == 0
    return contents


def lose_the_disk(tmp_path):
    """Returns a copy of the box's key."""
    key = shutil.copy(tmp_path / "data/box/secret.key", tmp_path)
    (tmp_path / "data").rename(tmp_path / f"lost-{time.time_ns()}")
    return key


def test_an_upgrade_in_place(contents, start_box, store, tmp_path):
    box = start_box()
    box.until_events("tick", host=SITE, target="/soon")
    assert_usage_and_audit_are_there(box, contents)
    assert_all_is_there(box, contents)
    assert box.instance()["notices"] == []
    assert_all_can_be_used(box, contents, store)

    # The released version kept these on its disk alone.
    assert box.stop() == 0
    box = start_box("15m", "--store", store, "--recover", "--key", lose_the_disk(tmp_path))
    assert_usage_and_audit_are_there(box, contents)


def test_what_its_apps_kept_at_home_stays_there_and_is_saved(start_box, store, tmp_path):
    """One instance is woken after the upgrade, and the other sleeps until the disk is lost."""
    old = start_box("15m", "--store", store, command=released_command())
    old.deploy()
    old.call("PUT", f"/apps/app/instances/{SECOND}")
    for host in (APP, SECOND):
        write_at_home(old, host)
    assert old.stop() == 0

    box = start_box()
    assert_home_is_there(box, APP)
    assert box.stop() == 0

    box = start_box("15m", "--store", store, "--recover", "--key", lose_the_disk(tmp_path))
    for host in (APP, SECOND):
        assert_home_is_there(box, host)


def test_its_usage_keeps_the_prices_that_it_ran_with(start_box, tmp_path):
    (sheet := tmp_path / "rates.toml").write_text("instance_hours.price = 36000")
    old = start_box("15m", "--rates", sheet, command=released_command())
    old.deploy()
    old.call("DELETE", "/apps/app")
    owed = old.json("bill")["usd"]
    assert (old.stop(), float(owed) > 0) == (0, True)
    for options in (["--rates", sheet], []):
        box = start_box("15m", *options)
        assert (box.json("bill")["usd"], box.stop()) == (owed, 0)


def test_a_recovery_from_its_store(contents, start_box, store, tmp_path):
    box = start_box("15m", "--store", store, "--recover", "--key", lose_the_disk(tmp_path))
    box.until_events("tick", host=SITE, target="/soon")
    assert_all_is_there(box, contents)
    assert_all_can_be_used(box, contents, store)
