"""What a webhook is told, how often, and where it may lead."""

from ipaddress import ip_network

import pytest

from carlos.control.operations import apps, data
from carlos.control.reports.posting import checked_url
from carlos.db.journal.journal import EventKind
from carlos.model.errors import BadInput, WakeFailed
from carlos.model.times import HOUR
from tests.support.fake_runtime import answering
from tests.support.hook import receiver
from tests.support.keeping import Kept
from tests.support.world import HOST

LOOPBACK = [ip_network("127.0.0.0/8"), ip_network("::1")]


@pytest.fixture
def hook():
    with receiver() as server:
        yield server


@pytest.fixture
def world(make_world, hook):
    world = make_world("60s", webhook_networks=LOOPBACK)
    world.configure(webhook=hook.url)
    return world


def told(hook):
    return [message["event"] for message in hook.messages]


def troubles(world, instance):
    return [event.data["message"] for event in world.events(instance, EventKind.TROUBLE)]


def test_a_tick_is_news_once_it_has_failed_for_good(world, instance, hook):
    world.runtime.handler = answering(500)
    world.schedule(cron="1 0 * * *")
    world.advance_to(900)
    assert told(hook) == []
    world.advance_to(HOUR)
    (message,) = hook.messages
    assert message.items() >= {"event": "tick failed", "host": HOST, "timer": "job"}.items()
    assert hook.hosts == [f"localhost:{hook.server_port}"]


def test_the_same_news_is_told_once_in_a_quarter_of_an_hour(world, instance, hook):
    world.runtime.handler = answering(404)
    world.schedule(every="10s")
    world.advance(HOUR - 60)
    assert told(hook) == ["tick refused"] * 4


def test_a_failed_wake(world, instance, hook):
    world.runtime.broken.add("v1")
    with pytest.raises(WakeFailed):
        world.visit()
    world.advance(1)
    assert told(hook) == ["wake failed"]
    assert "exited with status 7" in hook.messages[0]["text"]


def test_a_restore_asked_for_and_one_after_damage(world, hook):
    kept = Kept(world)
    kept.park("a")
    world.do(data.restore_snapshot, HOST, data.RestoreSettings(snapshot=1))
    world.advance(10)
    kept.paths.database.write_bytes(b"not a database" * 100)
    world.visit()
    world.advance(1)
    assert told(hook) == ["data restored"] * 2


@pytest.mark.parametrize(
    ("statuses", "tries", "trouble"),
    [([503, 429], 3, None), ([500] * 9, 4, "500"), ([404], 1, "404"), ([307], 1, "307")],
)
def test_retries_and_giving_up(world, instance, hook, statuses, tries, trouble):
    hook.statuses, world.runtime.handler = statuses, answering(404)
    world.schedule(cron="1 0 * * *")
    world.advance_to(HOUR)
    assert [message["id"] for message in hook.messages] == [hook.messages[0]["id"]] * tries
    expected = [f"the webhook was not told: it answered {trouble}"] if trouble else []
    assert troubles(world, instance) == expected


def test_a_waiting_message_survives_a_restart_and_is_then_sent_once(world, instance, hook):
    hook.statuses, world.runtime.handler = [503, 503], answering(404)
    world.schedule(cron="1 0 * * *")
    world.advance_to(100)
    assert len(hook.messages) == 2
    assert not any(b"hunter2" in path.read_bytes() for path in world.layout.box.rglob("*.json"))
    for _ in range(2):
        world.stop()
        world.start("60s", webhook_networks=LOOPBACK)
        world.advance(HOUR)
        assert hook.messages == [hook.messages[0]] * 3


def test_a_name_that_leads_to_a_private_address_is_not_called(make_world, hook):
    world = make_world()
    instance = world.add()
    world.configure(webhook=hook.url)
    world.runtime.handler = answering(404)
    world.schedule(cron="1 0 * * *")
    world.advance_to(HOUR)
    (trouble,) = troubles(world, instance)
    assert ("is private" in trouble, hook.messages) == (True, [])


@pytest.mark.parametrize(
    "host",
    ["127.0.0.1", "10.1.2.3", "169.254.1.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "[::1]",
     "[::ffff:10.0.0.1]", "[fd00::1]", "[64:ff9b::a00:1]", "[2002:a00:1::]"],
)  # fmt: skip
def test_a_private_address_is_refused_when_it_is_set(host):
    with pytest.raises(BadInput, match="is private"):
        checked_url(f"http://{host}/", [])


@pytest.mark.parametrize(
    "url", ["example.com", "ftp://a/", "http://", "http://a:x/", "http://a/ b"]
)
def test_a_bad_url(url):
    with pytest.raises(BadInput, match="bad webhook"):
        checked_url(url, [])


def test_the_url_is_sealed_and_can_be_removed(world):
    assert [app.webhook for app in world.do(apps.list_apps, "", 9).items] == ["localhost"]
    assert not any(b"hunter2" in path.read_bytes() for path in world.layout.box.glob("*.db*"))
    world.configure(webhook="")
    assert [app.webhook for app in world.do(apps.list_apps, "", 9).items] == [None]


def test_a_start_that_falls_back_to_the_old_version_is_no_failed_wake(world, instance, hook):
    world.visit()
    world.configure(swap="hold")
    world.runtime.broken.add("v2")
    with pytest.raises(WakeFailed):
        world.deploy("v2")
    assert (world.visit(), told(hook)) == ("v1", [])
