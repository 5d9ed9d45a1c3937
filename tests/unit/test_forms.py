import pytest
from hypothesis import given
from hypothesis import strategies as st

from carlos.model import names
from carlos.model.addresses import Address
from carlos.model.errors import BadInput
from carlos.model.sizes import parse_size
from carlos.model.times import DAY, format_duration, parse_duration, parse_time


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("1s", 1), ("90s", 90), ("1h30m", 5400), ("30d", 30 * DAY), (" 5m\n", 300)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@given(st.integers(1, 30 * DAY))
def test_a_printed_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == seconds


BAD = {
    parse_duration: ["", "0s", "5", "-5m", "1mm", "500ms", "1.5h", "30m1h", "30d1s", "\u0665m"],
    parse_time: ["tomorrow", "2030-01-31", "2030-01-31T09:00:00", "9999-12-31T23:59:59-23:00"],
    names.app_name: ["", "My App", "-a", "a-", "a.b", "../a", "a\n", "a" * 64],
    names.timer_name: ["", "-a", "Job", "a/b", "a\n", "a" * 33],
    names.version_name: ["", "..", "v 1", "v1\r\nX: y", "a/b"],
    names.host_name: ["", "a..b", "a:80", "http://a", "a_b", "a/b", "\u212a.com", "a." * 128],
    names.request_path: ["", "tick", "/a b", "/a\r\nX: y", "/caf\u00e9", "/a#b", "/" * 2049],
    Address.parse: ["8080", "localhost", ":80", "a:65536", "::1:80"],
}


@pytest.mark.parametrize(
    ("check", "value"),
    [(check, value) for check, values in BAD.items() for value in values],
    ids=lambda x: x.__name__ if callable(x) else x[:20],
)
def test_a_bad_value_gets_one_line_that_names_it_and_the_form(check, value):
    with pytest.raises(BadInput) as refusal:
        check(value)
    line = str(refusal.value)
    assert repr(value[:80])[:-1] in line
    assert "expected" in line
    assert "\n" not in line


def test_a_host_is_stored_in_lower_case_without_its_dot():
    assert names.host_name("Shop.Example.COM.") == "shop.example.com"


@pytest.mark.parametrize(
    "variables", [{"1A": ""}, {"A B": ""}, {"CARLOS_DB": "x"}, {"A": "\0"}, {"A": "x" * 70_000}]
)
def test_bad_variables(variables):
    with pytest.raises(BadInput):
        names.environment(variables)


def test_control_characters_are_spelled_out():
    assert names.printable("a\x1b[2J\n\u202e\u00e9") == "a\\x1b[2J\\n\\u202e\u00e9"


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("500MB", 500_000_000), ("1.5 gb", 1_500_000_000), ("2GiB", 2**31), ("64k", 64_000)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1GB", "GB", "1 XB", "1e9", "1,5GB", "\u0661GB"])
def test_a_bad_size_is_named(text):
    with pytest.raises(BadInput, match="bad size"):
        parse_size(text)
