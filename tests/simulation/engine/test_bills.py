"""The rate sheet, and bills by it."""

import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

from carlos.control.operations import deleting
from carlos.control.operations.bills import bill
from carlos.control.operations.forecasts import forecast_app
from carlos.control.operations.usage import list_usage
from carlos.db.meter.meter import Meter
from carlos.db.meter.tables import MIGRATIONS
from carlos.model.errors import BadInput
from carlos.model.prices import DEFAULT_RATES, GB, Rate, parse_rates
from carlos.model.times import DAY, HOUR
from tests.support.world import HOST, MIDNIGHT

SHEET = """
instance_hours.price = 0.1
egress = { price = 0.07, free = 2 }
storage = { price = 31, free = 1 }
apps = { price = 3.10 }
memory = { price = 100, free = 0.05 }
"""


def lines(world, since=None, until=None):
    found = world.do(bill, since, until)
    assert found.usd == sum(line.usd for line in found.lines)
    return {(line.month, line.item): str(line.usd) for line in found.lines if line.usd}


def send(world, size):
    stay = world.enter()
    stay.sent = size
    stay.leave()


def test_prices_are_exact_and_the_rest_keeps_its_default():
    rates = parse_rates("[egress]\nprice = 0.1", "rates.toml")
    assert rates == DEFAULT_RATES | {"egress": Rate(Decimal("0.1"))}


@pytest.mark.parametrize(
    ("sheet", "named"),
    [
        ("[egres]\nprice = 1", "unknown key 'egres'"),
        ("[egress]\nprise = 1", "unknown key 'egress.prise'"),
        ("[instance_hours]\nfree = 1", "unknown key 'instance_hours.free'"),
        ("[memory]\nprice = -0.01", "bad memory.price in rates.toml: -0.01"),
        ("[apps]\nfree = -1", "bad apps.free"),
        ("[apps]\nprice = nan", "bad apps.price"),
        ("[apps]\nprice = 1e999999", "bad apps.price"),
        ("[apps]\nprice = 1e-999999", "bad apps.price"),
        ("[apps]\nprice = '$1'", "apps.price in rates.toml is not a number"),
        ("[apps]\nprice = true", "apps.price in rates.toml is not a number"),
        ("apps = 1", "apps in rates.toml is not a table"),
        ("[apps]\nprice = 0,02", "line 2"),
    ],
)
def test_a_bad_sheet_is_refused_by_name(sheet, named):
    with pytest.raises(BadInput, match=named):
        parse_rates(sheet, "rates.toml")


def test_by_default_only_awake_time_costs_anything(world, instance):
    world.schedule(every="5m")
    send(world, 5 * GB)
    world.advance_to(3 * HOUR)
    assert lines(world) == {("2030-01", "instance_hours"): "0.03"}


def test_each_month_has_its_allowances_and_a_deleted_app_is_still_billed(make_world):
    world = make_world("1h", rates=parse_rates(SHEET, "the sheet"))
    record = world.add().record
    world.box.meter.note_size(record, 31 * GB)
    for day, size in ((0, 3 * GB), (1, 9 * GB), (26, 3 * GB)):
        world.wall_offset = MIDNIGHT + day * DAY - world.loop.time()
        send(world, size)
        world.advance(2 * HOUR)
    world.schedule(every="1m")
    assert world.do(forecast_app, "app", None).usd_per_month == 73
    world.do(deleting.delete_app, "app", purge=True)
    world.wall_offset += 10 * DAY
    world.release(app="other")

    assert lines(world, "2030-01-01T00:00:00Z", "2030-02-01T00:00:00Z") == {
        ("2030-01", "instance_hours"): "0.20",
        ("2030-01", "egress"): "0.70",
        ("2030-01", "storage"): "744.00",  # 31 GB for 25 days of 31, less 1
        ("2030-01", "apps"): "2.50",
        ("2030-01", "memory"): "5.49",  # 50 MiB for two hours, less 0.05
    }
    assert lines(world) == {
        ("2030-02", "instance_hours"): "0.10",
        ("2030-02", "egress"): "0.07",
        ("2030-02", "storage"): "6.18",  # for 26 hours of 672
        ("2030-02", "apps"): "0.12",
        ("2030-02", "memory"): "0.24",
    }
    assert len(lines(world, "3000d")) == 10
    assert [row.host for row in world.do(list_usage, None, None, None).items] == [HOST]


def restart(world, sheet):
    world.stop()
    world.start("60s", rates=None if sheet is None else parse_rates(sheet, "the sheet"))


def test_a_price_applies_from_when_it_was_set_and_is_remembered(make_world):
    world = make_world(rates=parse_rates("instance_hours.price = 1", "the sheet"))
    world.add(hibernate=False)
    for sheet in ("instance_hours.price = 2", None, "instance_hours.price = 2", ""):
        world.advance(HOUR)
        restart(world, sheet)
        assert lines(world, None, "2030-01-07T01:00:00Z") == {("2030-01", "instance_hours"): "1.00"}
    world.advance(HOUR)
    found = world.do(bill, None, None).lines
    assert [(one.since, str(one.usd)) for one in found if one.item == "instance_hours"] == [
        ("2030-01-01T00:00:00Z", "1.00"),
        ("2030-01-07T01:00:00Z", "6.00"),
        ("2030-01-07T04:00:00Z", "0.01"),
    ]
    assert len(found) == 7
    assert world.do(list_usage, None, None, None).items[0].usd == pytest.approx(7.01, abs=0.001)
    assert world.do(forecast_app, "app", None).usd_per_month == 7.30


def test_a_new_price_does_not_renew_the_allowance(make_world):
    world = make_world("60s", rates=parse_rates("egress = { price = 1, free = 5 }", "the sheet"))
    world.add()
    send(world, 3 * GB)
    world.advance(600)
    restart(world, "egress = { price = 10, free = 5 }")
    send(world, 3 * GB)
    world.advance(600)
    found = [line for line in world.do(bill, None, None).lines if line.item == "egress"]
    assert [(line.free, line.billable, line.usd) for line in found] == [(5, 0, 0), (2, 1, 10)]


def test_old_use_keeps_its_price_when_the_meter_joins_its_rows(make_world):
    world = make_world("60s")
    world.add()
    send(world, 9 * GB)
    world.advance(600)
    restart(world, "egress.price = 1")
    world.advance(1800)
    send(world, GB)
    for _ in range(2):  # first by the hour, and then by the day
        world.advance(600)
        world.wall_offset += 40 * DAY
        restart(world, None)
        world.advance(1)
        assert lines(world, "2030-01-01") == {("2030-01", "egress"): "1.00"}


def test_stored_data_is_metered_while_it_sleeps_or_is_kept_and_until_it_is_purged(kept):
    world = kept.world

    def gb_hours(since):
        return sum(row.storage_gb_hours for row in world.do(list_usage, None, since, None).items)

    kept.park("a")
    size = kept.instance.data.stored.size
    world.do(deleting.delete_instance, "app", HOST, purge=False)
    world.advance(5 * HOUR)
    assert gb_hours("4h") == pytest.approx(4 * size / GB, rel=0.001)
    world.do(deleting.purge_kept, HOST)
    world.advance(3 * HOUR)
    assert gb_hours("4h") == pytest.approx(size / GB, rel=0.001)


def test_a_meter_of_the_first_format_opens_whole(world, tmp_path):
    with closing(sqlite3.connect(tmp_path / "meter.db")) as db:
        db.executescript(f"{MIGRATIONS[0]}; PRAGMA user_version = 1")
        db.execute("INSERT INTO usage VALUES ('a', 'i', 'h', 'visitor', 5, 65, 60, 0)")
        db.commit()
    with closing(Meter(tmp_path / "meter.db", world.clock)) as meter:
        assert world.run(meter.usage(["a"], 0, 100))["i"].by_cause == {"visitor": 60}


def test_a_crash_just_after_a_purge_does_not_bill_that_data_for_ever(kept):
    world = kept.world
    world.add("on.localhost", hibernate=False)
    kept.park("a")
    world.advance(HOUR)
    world.do(deleting.delete_instance, "app", HOST, purge=True)
    world.crash()
    world.advance(2 * HOUR)
    row, _ = world.do(list_usage, None, "2030-01-07", None).items
    assert (row.deleted, row.storage_gb_hours) == (True, pytest.approx(8192 / GB, rel=0.02))
