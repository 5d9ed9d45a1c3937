"""Passive and blocked paths."""

import pytest

from carlos.model.errors import WakeFailed
from carlos.model.screen import Answered


def status(world, target, method=b"GET"):
    """The edge's own, or "app"."""
    try:
        world.visit(target=target, method=method)
    except Answered as answer:
        return answer.status
    return "app"


def test_a_monitor_keeps_getting_answers_and_the_app_sleeps_on_time(world, instance):
    world.configure(passive=["/healthz"])
    world.visit()
    answers = []
    for _ in range(8):
        world.advance(224)
        answers.append(status(world, b"/healthz?t=1"))
    assert answers == ["app"] * 4 + [200] * 4
    assert world.lifetimes == [(0, 900)]
    assert world.why().last_visit.path == "/"


@pytest.mark.parametrize(
    ("method", "target", "expected"),
    [
        (b"HEAD", b"/healthz", 200),
        (b"POST", b"/healthz", "app"),
        (b"GET", b"/healthz/deep", "app"),
        (b"POST", b"/wp-login", 404),
        (b"GET", b"//%77p-admin/x", 404),
        (b"GET", b"/a/b.php?x", 404),
        (b"GET", b"/?page=a.php", "app"),
    ],
)
def test_what_is_screened_wakes_nothing(world, instance, method, target, expected):
    world.configure(passive=["/healthz"], block=["/wp-*", "*.php"])
    assert status(world, target, method) == expected
    assert instance.state.is_down == (expected != "app")


def test_a_monitor_hears_of_a_failed_wake(world, instance):
    world.configure(passive=["/healthz"])
    world.runtime.broken = {"v1"}
    for target in (b"/", b"/healthz"):
        with pytest.raises(WakeFailed):
            status(world, target)
        world.advance(600)
    assert len(world.runtime.servers) == 1
