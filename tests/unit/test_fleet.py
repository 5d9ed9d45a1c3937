"""Placement, and what a takeover makes of an instance's data."""

from collections import Counter

import pytest

from carlos.model.fleet import BoxRecord, place, surplus


def box(name, capacity=100, **more):
    return BoxRecord(
        name=name, disk="", address="", window=60, capacity=capacity, version="", **more
    )


@pytest.mark.parametrize(
    ("boxes", "owned", "expected"),
    [
        ([box("a"), box("b")], {}, {"a": 6, "b": 6}),
        ([box("a"), box("b")], {"a": 10}, {"a": 1, "b": 11}),
        ([box("a"), box("b", 300)], {}, {"a": 3, "b": 9}),
        ([box("a", draining=True), box("b")], {"b": 500}, {"b": 12}),
        ([box("a", draining=True)], {}, {}),
    ],
)
def test_instances_go_where_there_is_most_free_capacity(boxes, owned, expected):
    orphans = list("abcdefghijkl")
    plan = list(place(orphans, boxes, owned))
    assert Counter(name for _, name in plan) == expected
    assert list(place(orphans[::-1], boxes[::-1], owned)) == plan


@pytest.mark.parametrize(
    ("owned", "total", "expected"), [(1, 1, 0), (2, 3, 0), (53, 95, 0), (54, 95, 1)]
)
def test_only_what_is_beyond_a_tenth_over_its_share_is_given_away(owned, total, expected):
    assert surplus(box("a"), owned, [box("a"), box("b")], total) == expected
