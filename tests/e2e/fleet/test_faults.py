"""What each failure costs, under a writing client and a schedule."""

import http.client
import json
import shutil
import signal
import socket
import time
from base64 import b64encode
from itertools import groupby, pairwise

import pytest

from carlos.base.layout import Layout
from carlos.model.fleet import Owner
from carlos.model.snapshots import Snapshot
from carlos.model.times import format_time
from carlos.storage.snapshots.capture import Order
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.transfer import mirror
from carlos.storage.store import parse_store
from tests.support import data
from tests.support.box import refusal
from tests.support.fleet import Writer
from tests.support.waiting import is_running, until

EVERY = 6
OUTAGE = 60


def deploy(box, **config):
    box.deploy(**config)
    box.schedule(every=f"{EVERY}s")


def occurrences(box, host="app.localhost"):
    ticks = (event["headers"] for event in box.events("tick", host=host))
    return sorted(
        {int(h["x-carlos-schedule-at"]) for h in ticks if h["x-carlos-schedule"] == "job"}
    )


def assert_no_tick_missed(box, since):
    now = time.time()
    until(lambda: occurrences(box) and occurrences(box)[-1] > now, "the next tick")
    assert max(b - a for a, b in pairwise([since, *occurrences(box)])) <= EVERY


def set_once(box, host, name, at):
    env = box.get("/env", host=host).json()["env"]
    connection = http.client.HTTPConnection("box")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(env["CARLOS_CONTROL_SOCKET"])
    body = json.dumps({"at": format_time(at), "path": f"/{name}"})
    token = {"Authorization": f"Bearer {env['CARLOS_ADMIN_TOKEN']}"}
    connection.request("PUT", f"/schedule/{name}", body, token)
    assert connection.getresponse().status == 200
    connection.close()


def owners_in_turn(*writers):
    acks = sorted((ack for writer in writers for ack in writer.acks), key=lambda ack: ack.at)
    return [box for box, _ in groupby(ack.box for ack in acks)]


def test_draining_and_restarting_each_box_in_turn_loses_nothing(make_fleet):
    fleet = make_fleet(members=3)
    a, *_ = fleet.start_all("abc")
    deploy(a)
    began = time.time()
    with Writer(fleet.boxes.values()) as writer:
        for name in "abcab":
            assert f"{name} is drained" in fleet.any.cli("fleet", "drain", name)
            assert (fleet.rows()[name]["state"], fleet.rows()[name]["instances"]) == ("drained", 0)
            writer.until_more(6)
            writer.go_through(box for box in fleet.boxes.values() if box.name != name)
            fleet.stop(name)
            fleet.start(name)
            writer.go_through(fleet.boxes.values())
    assert (writer.failures, writer.lost(fleet.any)) == ([], [])
    visited = owners_in_turn(writer)
    assert len(visited) > len(set(visited)) > 1  # so it has been away and come back
    assert_no_tick_missed(fleet.any, began)
    assert fleet.any.instance()["notices"] == []


def test_a_box_that_dies_with_its_disk(make_fleet):
    fleet = make_fleet(members=3)
    a = fleet.start("a", "3s")
    deploy(a)
    a.deploy("sleeper", next_due=(due := time.time() + 40))
    a.sql("CREATE TABLE kept AS SELECT 42", sleeper := "sleeper.localhost")
    a.deploy("once")
    set_once(a, "once.localhost", "reminder", due)
    b, c = (fleet.start(name, "3s") for name in "bc")
    with Writer([b, c]) as writer:
        a.until_parked(sleeper)
        writer.until_more()
        fleet.kill("a")
        shutil.rmtree(a.data)
        until(lambda: writer.acks[-1].box != "a", "another box to serve", timeout=30)
        writer.until_more()
    assert writer.lost(b) == []
    assert [row["host"] for row in b.json("instances", "list") if row["notices"]] == []

    b.until_events("tick", host="once.localhost", target="/reminder")
    until(lambda: "waking (next-due)" in b.cli("logs", "--host", sleeper), "the next-due wake")
    assert c.sql("SELECT * FROM kept", sleeper) == [[42]]
    until(lambda: occurrences(b)[-1] > due, "the schedule to carry on")
    assert fleet.rows()["a"]["state"] == "lost"
    b.cli("fleet", "remove", "a")
    until(lambda: list(fleet.rows(c)) == ["b", "c"])


@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_a_box_that_loses_touch_never_acknowledges_beside_the_next_owner(fleet, fault):
    relay = fleet.relay_to_etcd()
    a = fleet.start("a", etcd=f"http://127.0.0.1:{relay.port}")
    deploy(a)
    app, b = a.get().json()["pid"], fleet.start("b")
    (held := a.connect()).request("GET", "/?gate=late", headers={"Host": "app.localhost"})
    a.until_events("request", target="/?gate=late")
    at_a, at_b = Writer([a]), Writer([b])
    a.until_uploaded()
    with at_a, at_b:
        if fault == "frozen":
            a.process.send_signal(signal.SIGSTOP)
            a.open_gate("late")  # its answer now waits in the frozen box
        else:
            relay.carries = False
        until(lambda: at_b.acks[-1].box == "b", "b to take over", timeout=60)
        assert not is_running(app)
        a.process.send_signal(signal.SIGCONT)
        relay.carries = True
        until(lambda: at_a.acks[-1].box == "b", "a to rejoin and forward", timeout=60)
    assert owners_in_turn(at_a, at_b) == ["a", "b"]
    assert (at_a.lost(b), at_b.lost(b), b.instance()["notices"]) == ([], [], [])
    with pytest.raises(ConnectionError):
        held.getresponse()

    b.cli("fleet", "drain", "b")  # back to the box that still has its old copy
    assert a.instance()["box"] == "a"
    assert (at_a.lost(a), at_b.lost(a)) == ([], [])
    assert "this box's old copy is in" in a.cli("logs")


def test_a_release_whose_answer_is_lost_is_never_taken_back(fleet):
    relay = fleet.relay_to_etcd()
    a = fleet.start("a", etcd=f"http://127.0.0.1:{relay.port}")
    a.deploy()
    a.sql("CREATE TABLE writes (number PRIMARY KEY)")
    b = fleet.start("b")
    release = Owner(box="a", disk=Layout(a.data).disk.read_text(), epoch=1, released=True)
    relay.last_words = b64encode(release.model_dump_json().encode())
    drain = b.start_cli("fleet", "drain", "a")
    until(lambda: "taken over" in b.log, "b's claim")

    # Nor does a refusal of the second attempt say anything about the first.
    member = fleet.etcd.call("maintenance/status")["header"]["member_id"]
    fleet.etcd.call("maintenance/alarm", action="ACTIVATE", memberID=member, alarm="NOSPACE")
    relay.carries = True
    until(lambda: b"space exceeded" in relay.seen, "etcd to refuse a")
    fleet.etcd.call("maintenance/alarm", action="DEACTIVATE", memberID=member, alarm="NOSPACE")

    until(lambda: "handed over" in a.log or "cannot leave" in a.log, "a to settle it")
    assert "cannot leave" not in a.log
    with Writer([a, b]) as writer:
        drain.communicate()
    assert (drain.returncode, owners_in_turn(writer), writer.lost(a)) == (0, ["b"], [])


def test_the_death_of_etcds_leader_fails_nothing(make_fleet):
    fleet = make_fleet(members=3)
    leader = fleet.etcd.leader()
    fleet.etcd.urls.insert(0, fleet.etcd.urls.pop(leader))  # so that every box is using it
    a, b, c = fleet.start_all("abc")
    deploy(a)
    began = time.time()
    with Writer([a, b, c]) as writer:
        fleet.etcd.processes[leader].kill()
        b.cli("instances", "create", "--host", "new.localhost")
        assert c.get(host="new.localhost").status == 200
        until(lambda: time.time() - began > 16 and writer.acks, "a whole lease to pass")
    assert (writer.failures, writer.lost(c), len(owners_in_turn(writer))) == ([], [], 1)
    assert_no_tick_missed(a, began)
    assert not any("lost its lease" in box.log for box in (a, b, c))


def test_apps_serve_while_the_store_is_down_and_it_catches_up(fleet):
    a = fleet.start("a")
    deploy(a)
    b = fleet.start("b")
    with Writer([a, b]) as writer:
        fleet.minio.stop()
        until(lambda: (b.instance()["upload_lag_seconds"] or 0) > OUTAGE, "the lag", OUTAGE + 30)
        assert "behind since" in b.cli("instances", "list")
        fleet.minio.start()
    until(lambda: b.instance()["upload_lag_seconds"] is None, "it to catch up", timeout=60)
    assert writer.failures == []
    fleet.kill("a")
    assert writer.lost(b) == []


def test_a_takeover_leaves_a_notice_exactly_where_an_instance_was_behind(fleet):
    a = fleet.start("a")
    hosts = [f"{app}.localhost" for app in ("steady", "caught-up", "behind", "unconfirmed")]
    _, caught_up, behind, _ = hosts
    for host in hosts:
        a.deploy(host.removesuffix(".localhost"))
    a.cli("apps", "set", "unconfirmed", "--no-confirm-writes")
    for host in hosts:
        a.sql("CREATE TABLE writes AS SELECT 1", host)
        a.until_uploaded(host)
    b = fleet.start("b")

    fleet.minio.stop()
    a.sql("INSERT INTO writes VALUES (2)", caught_up)
    assert b.instance(caught_up)["durability"] == "behind"
    fleet.minio.start()
    until(lambda: b.instance(caught_up)["durability"] == "confirmed", "it to catch up")

    fleet.minio.stop()
    a.sql("INSERT INTO writes VALUES (2)", behind)
    fleet.kill("a")
    shutil.rmtree(a.data)
    fleet.minio.start()
    assert [len(b.sql("SELECT * FROM writes", host)) for host in hosts] == [1, 2, 1, 1]
    notices = [[one["text"] for one in b.instance(host)["notices"]] for host in hosts]
    loss = "box a was lost, so the data is what had reached the store"
    assert notices == [[], [], [loss], [loss]]


def test_a_wake_after_a_cut_keeps_its_writes_and_a_late_upload_is_never_used(fleet):
    relay = fleet.relay_to_etcd()
    a = fleet.start("a", "1s", etcd=f"http://127.0.0.1:{relay.port}")
    for app in ("app", "late"):
        a.deploy(app)
        a.sql("CREATE TABLE writes (number PRIMARY KEY)", f"{app}.localhost")
        a.until_parked(f"{app}.localhost")
    b, late = fleet.start("b"), a.instance("late.localhost")["id"]
    relay.carries = False
    with Writer([a]) as writer:
        until(lambda: writer.failures, "a's deadline")
    assert len(writer.acks) > 20
    until(lambda: "app.localhost: taken over" in b.log, "the takeover")
    assert writer.lost(b) == []
    relay.carries = True

    series = Series.of_instance(parse_store("s3://bucket/fleet", fleet.minio.env), late)
    (stale := fleet.directory / "stale").mkdir()
    data.write(stale / "app.db", "from the old owner")
    until(lambda: "late.localhost: taken over" in b.log, "the takeover")
    afterwards = int(time.time()) + 1
    mirror(Order(stale, Snapshot(1, 0, afterwards, "park"), series), fleet.directory)
    assert b.sql("SELECT * FROM writes", "late.localhost") == []
    assert len(series.listed()) == len(b.json("db", "snapshots", "--host", "late.localhost")) + 1


def test_a_box_that_stops_with_unsaved_data_keeps_those_instances(fleet):
    a = fleet.start("a")
    a.deploy()
    b = fleet.start("b")
    fleet.minio.stop()
    a.sql("CREATE TABLE kept AS SELECT 42")
    assert (fleet.boxes.pop("a").stop(), "is not in the store" in a.log) == (1, True)
    fleet.minio.start()
    assert ("which has stopped" in b.cli("instances", "list"), b.get().status) == (True, 503)
    assert "wait for it: app.localhost" in refusal(b.try_cli("fleet", "remove", "a"))
    change = b.api.patch("/apps/app/env?host=app.localhost", json={"set": {"A": "1"}})
    assert "waits for box a" in change.json()["message"]
    assert "AWS_SECRET" in fleet.refused("a", a.data, {"AWS_SECRET_ACCESS_KEY": "mistyped"})
    assert "wait for the --data" in fleet.refused("a", fleet.directory / "mistyped")
    assert (fleet.rows()["a"]["state"], b.get().status) == ("stopped", 503)
    fleet.start("a")
    assert b.sql("SELECT * FROM kept") == [[42]]


def test_a_catalog_that_has_gone_back_is_recovered_from_the_store(fleet):
    a = fleet.start("a", "1s")
    a.deploy()
    a.sql("CREATE TABLE writes (number)")
    a.until_parked()
    key = b64encode(f"/carlos/status/data/{a.instance()['id']}".encode()).decode()
    (old,) = fleet.etcd.call("kv/range", key=key)["kvs"]
    a.sql("INSERT INTO writes VALUES (1)")
    fleet.stop("a")
    fleet.etcd.call("kv/put", key=key, value=old["value"])
    assert fleet.start("b", "1s", "--recover").sql("SELECT * FROM writes") == [[1]]


def test_no_box_joins_a_restored_etcd_until_one_has_recovered(fleet, tmp_path):
    a = fleet.start("a")
    a.deploy()
    a.sql("CREATE TABLE writes (number)")
    fleet.stop("a")
    with fleet.etcd.stopped() as directory:
        shutil.copytree(directory, tmp_path / "backup")
    fleet.start("a").sql("INSERT INTO writes VALUES (1)")
    fleet.stop("a")
    with fleet.etcd.stopped() as directory:
        shutil.rmtree(directory)
        (tmp_path / "backup").rename(directory)

    assert "start one box with --recover" in fleet.refused("a", a.data)
    fleet.start("b", "15m", "--recover")
    assert fleet.start("a").sql("SELECT * FROM writes") == [[1]]


def test_after_all_of_etcd_was_away_each_box_carries_on_with_its_own_copies(fleet):
    a = fleet.start("a")
    a.deploy()
    b, (etcd,) = fleet.start("b"), fleet.etcd.processes
    with Writer([a, b]) as writer:
        etcd.send_signal(signal.SIGSTOP)
        until(lambda: all("lost its lease" in box.log for box in (a, b)), "both deadlines")
        etcd.send_signal(signal.SIGCONT)
        until(lambda: all(box.log.count("serving apps") == 2 for box in (a, b)), "both to rejoin")
        writer.until_more()
    assert (writer.lost(b), owners_in_turn(writer), a.instance()["notices"]) == ([], ["a"], [])


def test_a_retry_follows_its_instance(fleet):
    a = fleet.start("a")
    a.deploy()
    a.schedule(path="/tick?status=500", cron="@yearly")
    a.cli("schedule", "run", "--name", "job")
    until(lambda: a.timers()[0]["last_status"] == "retrying", "the failure")
    before, b = a.timers(), fleet.start("b", "5m")
    b.cli("fleet", "drain", "a")
    until(lambda: b.timers() == [before[0] | {"window_seconds": 300}], "b to have the timer")
