"""Visitors against a real box and real processes."""

import hashlib
import os
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.sync.client import connect

from tests.support.waiting import is_running, until


@pytest.fixture
def pool():
    with ThreadPoolExecutor(100) as pool:
        yield pool


def sleeper(start_box, idle="1s", **config):
    """A box whose one instance has never run."""
    box = start_box(idle)
    content = box.release(version="v1", **config).read_bytes()
    box.call(
        "POST", "/apps/app/deploy", params={"instance": False, "version": "v1"}, content=content
    )
    box.call("PUT", "/apps/app/instances/app.localhost")
    return box


def raw(box, head):
    client = socket.create_connection(("127.0.0.1", box.port), timeout=30)
    client.sendall(f"{head}\r\nHost: app.localhost\r\n\r\n".encode())
    return client


def until_in_flight(box, count):
    until(lambda: box.why()["in_flight"] == count, f"{count} in flight")


def outlast_the_window(box):
    """Returns once an instance that was visited later has gone to sleep."""
    box.call("PUT", "/apps/app/instances/witness.localhost", json={"wait": True})
    box.until_state("asleep", "witness.localhost")


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_post_to_a_slow_sleeper_arrives_once_and_whole(start_box, chunked):
    box = sleeper(start_box, start_takes=1)
    body = random.Random(1).randbytes(1024 * 1024)
    pieces = (body[at : at + 50_000] for at in range(0, len(body), 50_000))
    assert box.request("POST", "/upload", pieces if chunked else body).status == 200
    assert [e["sha256"] for e in box.events("request")] == [hashlib.sha256(body).hexdigest()]


def test_a_post_during_a_stop_is_held_and_served_once_by_a_new_process(start_box, pool):
    box = sleeper(start_box, stop_gate="exit")
    old = box.get().json()["pid"]
    box.until_events("web stopping")
    posting = pool.submit(box.request, "POST", "/order", b"one")
    until_in_flight(box, 1)
    assert len(box.events("start")) == 1
    box.open_gate("exit")
    new = posting.result().json()["pid"]
    assert new != old
    assert [event["pid"] for event in box.events("request", target="/order")] == [new]


def test_a_hundred_requests_share_one_start(start_box, pool):
    box = sleeper(start_box, "15m", start_gate="listen")
    answers = [pool.submit(box.get) for _ in range(100)]
    until_in_flight(box, 100)
    box.open_gate("listen")
    assert [answer.result().status for answer in answers] == [200] * 100
    assert len(box.events("start")) == 1


def test_a_stream_arrives_line_by_line_and_the_window_starts_at_its_end(start_box):
    box = sleeper(start_box, "2s")
    connection = box.connect()
    connection.request("GET", "/stream?lines=3", headers={"Host": "app.localhost"})
    response = connection.getresponse()
    for number in range(3):
        if number == 2:
            outlast_the_window(box)
            ended = time.time()
        box.open_gate(f"line-{number}")
        assert response.readline() == b"%d\n" % number
    assert response.read() == b""
    assert box.until_events("web stopping", host="app.localhost")[0]["time"] >= ended + 2


def test_a_websocket_holds_the_instance_until_a_window_after_it_closes(start_box):
    box = sleeper(start_box)
    client = socket.create_connection(("127.0.0.1", box.port))
    with connect("ws://app.localhost/ws", sock=client) as websocket:
        outlast_the_window(box)
        websocket.send("still there?")
        assert websocket.recv(30) == "still there?"
        closed = time.time()
    assert box.until_events("web stopping", host="app.localhost")[0]["time"] >= closed + 1


def test_a_client_that_leaves_at_any_point_leaves_nothing_in_flight(start_box, pool):
    box = sleeper(start_box, "15m", start_gate="listen")
    with raw(box, "GET / HTTP/1.1"):
        until_in_flight(box, 1)
        patient = pool.submit(box.get)
        until_in_flight(box, 2)
    until_in_flight(box, 1)
    box.open_gate("listen")
    assert patient.result().status == 200

    with raw(box, "POST /upload HTTP/1.1\r\nContent-Length: 1000") as client:
        client.sendall(b"a part")
        box.until_events("uploading")
    until_in_flight(box, 0)

    with raw(box, "GET /stream?lines=1 HTTP/1.1") as client:
        assert client.recv(100).startswith(b"HTTP/1.1 200")
    until_in_flight(box, 0)


def test_targets_and_cookies_pass_unchanged(start_box):
    cookies = ["a=1", "b=2; Expires=Wed, 21 Oct 2037 07:28:00 GMT", "c=3; HttpOnly"]
    box = sleeper(start_box, cookies=cookies)
    assert box.get("/a%2Fb//c?x=%20&x=+").json()["target"] == "/a%2Fb//c?x=%20&x=+"
    response = box.get("/cookies?status=302", host="APP.localhost.:1234")
    assert (response.status, response.headers.get_all("Set-Cookie")) == (302, cookies)
    assert response.headers["X-Carlos-Version"] == "v1"
    assert box.get(host="nobody.localhost").status == 404


def test_a_request_from_outside_with_every_tick_header_and_the_token_is_a_visit(start_box):
    box = sleeper(start_box)
    token = box.get("/env").json()["env"]["CARLOS_ADMIN_TOKEN"]
    box.until_state("asleep")
    headers = {
        "Authorization": f"Bearer {token}",
        "X-Carlos-Schedule": "job",
        "X-Carlos-Schedule-Kind": "schedule",
        "X-Carlos-Schedule-At": "1",
        "User-Agent": "carlos-schedule/0.1.0",
    }
    assert box.request("POST", "/tick", headers=headers).status == 200
    [request] = box.events("request", target="/tick")
    assert not [name for name in request["headers"] if name.startswith("x-carlos-schedule")]
    why = box.why()
    assert (why["last_wake"]["cause"], why["last_visit"]["path"]) == ("visitor", "/tick")


def test_it_sleeps_with_its_sidecars_websocket_open_and_a_sidecar_wakes_nothing(start_box):
    box = sleeper(start_box, "3s")
    box.cli("apps", "set", "--sidecar")
    box.get()
    [sidecar] = box.until_events("sidecar")
    assert sidecar["answer"] == "101"
    box.until_state("asleep")
    assert box.events("sidecar cut off") == []
    assert box.events("sidecar stopped")[0]["time"] <= box.events("web stopping")[0]["time"]
    assert not is_running(sidecar["pid"])

    assert box.get(headers={"X-Carlos-Sidecar": ""}).status == 503
    assert len(box.events("start")) == 1


def test_a_crash_is_noticed_and_the_next_request_starts_the_app_again(start_box):
    box = sleeper(start_box, "15m")
    assert box.request("POST", "/crash").status == 502
    box.until_state("asleep")
    assert "exited with status 3 (last output: about to crash)" in box.instance()["reason"]
    for _ in range(5):
        pid = box.get().json()["pid"]
        os.kill(pid, signal.SIGKILL)
        until(lambda pid=pid: not is_running(pid))
    assert box.get().status == 200
    assert box.instance()["reason"] is None


def test_an_app_that_cannot_start_shows_why_to_its_member_and_not_to_visitors(start_box):
    box = sleeper(start_box, broken=True)
    response = box.get()
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    assert b"flux" not in response.body
    box.until_state("failed")
    for shown in (box.cli("instances", "list"), box.cli("why", "app.localhost"), box.log):
        assert "status 7" in shown
        assert "flux capacitor \\x1b[2J" in shown

    box.open_gate("mended")
    until(lambda: box.get().status == 200)


def test_deploys_under_steady_requests_and_ticks_fail_none(start_box, pool):
    box = start_box()
    box.deploy(version="v0")
    box.schedule(every="1s", path="/tick?gate=finish")
    [tick] = box.until_events("tick")
    done = []

    def keep_asking(method):
        connection, seen = box.connect(), set()
        while not done:
            connection.request(method, "/", headers={"Host": "app.localhost"})
            response = connection.getresponse()
            version = response.headers["X-Carlos-Version"]
            assert response.status == 200
            assert f'"version": "{version}"'.encode() in response.read()
            seen.add(version)
        return seen

    clients = [pool.submit(keep_asking, method) for method in ("GET", "POST")]
    try:
        for number in range(1, 6):
            box.deploy(version=f"v{number}")
            box.until_events("request", 4, version=f"v{number}")
    finally:
        done.append(True)
    assert len(set.union(*(client.result() for client in clients))) >= 5

    assert is_running(tick["pid"])
    box.open_gate("finish")
    until(lambda: not is_running(tick["pid"]))
    assert box.events("tick done", pid=tick["pid"])
    assert box.until_events("tick", 2)[1]["version"] == "v5"
