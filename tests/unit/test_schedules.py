from itertools import islice, pairwise, takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carlos.model.errors import BadInput
from carlos.model.schedules import Cron, Every, grid_offset, holds_awake
from carlos.model.times import DAY, HOUR, MINUTE, format_time, parse_time

NOW = parse_time("2026-01-01T00:00:00Z")
NEW_YORK = "America/New_York"


def upcoming(line, zone, after, count):
    return [
        format_time(t) for t in islice(Cron.parse(line, zone, NOW).after(parse_time(after)), count)
    ]


@pytest.mark.parametrize(
    ("line", "zone", "after", "times"),
    [
        ("30 1 * * *", NEW_YORK, "2026-11-01T00:00:00Z", ["11-01T05:30", "11-02T06:30"]),
        ("30 1 * * *", NEW_YORK, "2026-11-01T06:10:00Z", ["11-02T06:30"]),
        ("30 2 * * *", NEW_YORK, "2026-03-08T00:00:00Z", ["03-08T07:00", "03-09T06:30"]),
        ("30 * * * *", NEW_YORK, "2026-11-01T05:00:00Z", ["11-01T05:30", "11-01T06:30"]),
        ("@daily", None, "2026-01-01T00:00:00Z", ["01-02T00:00"]),
        ("0 9 13 jan FRI", None, "2026-01-08T00:00:00Z", ["01-09T09:00", "01-13T09:00"]),
        ("0\t9  * * 7\n", None, "2026-01-01T00:00:00Z", ["01-04T09:00"]),
    ],
)
def test_cron_follows_debians_rules(line, zone, after, times):
    assert upcoming(line, zone, after, len(times)) == [f"2026-{time}:00Z" for time in times]


@pytest.mark.parametrize(
    "line", ["", "* * * *", "* * * * * *", "60 * * * *", "*/0 * * * *", "@reboot", "0 0 30 2 *"]
)
def test_a_bad_cron_line_is_named(line):
    with pytest.raises(BadInput) as refusal:
        Cron.parse(line, None, NOW)
    assert repr(line) in str(refusal.value)


# The second could fire until 2006, and has named the hour that clocks skip ever since.
@pytest.mark.parametrize("line", ["0 0 */31 2 1#5", "*/5 2 8-14 3 */7"])
def test_a_cron_line_that_can_never_fire_is_refused(line):
    with pytest.raises(BadInput, match="never fire"):
        Cron.parse(line, NEW_YORK, NOW)


@pytest.mark.parametrize("zone", ["", "Mars/Olympus", "America", "../etc/passwd", "zone.tab"])
def test_a_bad_zone_is_named(zone):
    with pytest.raises(BadInput, match="time zone"):
        Cron.parse("@daily", zone, NOW)


@pytest.mark.parametrize(
    ("days", "numbers"),
    [
        ("sat-sun", "6,0"),
        ("wed,FRI-Sun", "3,5,6,0"),
        ("6-0", "6,0"),
        ("mon-sun/3", "1,4,0"),
        ("sun-sun", "0"),
    ],
)
def test_a_range_of_weekdays_may_end_on_sunday(days, numbers):
    named, numbered = (Cron.parse(f"30 9 * * {each}", None, 0) for each in (days, numbers))
    assert list(islice(named.after(0), 9)) == list(islice(numbered.after(0), 9))


def test_the_grid_offset_never_changes():
    assert grid_offset("app.localhost") == 53460116717673


@given(st.integers(1, 30 * DAY), st.integers(0, 2**48), st.floats(1e9, 2e9), st.integers(0, 50))
def test_every_catches_up_along_its_own_grid(interval, offset, now, passed):
    rhythm = Every(interval, offset)
    times = list(islice(rhythm.after(now), passed + 1))
    assert now < times[0] <= now + interval
    assert rhythm.catch_up(times[0], times[-1] + interval - 0.5) == (times[-1], passed)


@pytest.mark.parametrize(
    ("rhythm", "window", "holds"),
    [
        (Every(900), 900, True),
        (Every(901), 900, False),
        (Cron("*/15 * * * *"), 900, True),
        (Cron("*/15 * * * *"), 899, False),
        (Cron("*/15 * * * *", NEW_YORK), 900, True),
        (Cron("0,10,20,30,40 * * * *"), 900, False),
        (Cron("* * * * 1-6"), 900, False),
        (Cron("* * * 1-11 *"), 900, False),
        (Cron("0 0 * * *"), DAY, True),
        (Cron("0 0 * * *", NEW_YORK), DAY, False),  # one day a year has 25 hours
        (Cron("0 0 1-28 * *"), 4 * DAY, True),
        (Cron("0 0 1-28 * *"), 4 * DAY - 1, False),
    ],
    ids=str,
)
def test_holds_awake(rhythm, window, holds):
    assert holds_awake(rhythm, window, NOW) is holds


@settings(max_examples=12)
@given(
    st.sampled_from(["0", "10,50"]),
    st.sampled_from(["*/6", "2", "1,13", "0-23/4"]),
    st.sampled_from(["* * *", "* * 1-5", "1-27 * *", "*/2 * *"]),
    st.sampled_from(["UTC", NEW_YORK]),
)
def test_holds_awake_agrees_with_walking_a_year(minute, hour, days, zone):
    cron = Cron(f"{minute} {hour} {days}", zone)
    times = takewhile(lambda time: time < NOW + 366 * DAY, cron.after(NOW))
    longest = max(later - earlier for earlier, later in pairwise(times))
    assert not holds_awake(cron, longest - MINUTE, NOW)
    assert holds_awake(cron, longest + (0 if zone == "UTC" else HOUR), NOW)
