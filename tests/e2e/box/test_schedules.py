"""Ticks and the control socket against a real box."""

import os
import signal
import time

import httpx

from carlos import __version__
from carlos.model.times import format_time, parse_time
from tests.support.box import CARLOS
from tests.support.waiting import until

WARNING = "fires at least as often as the idle window"


def test_a_tick_wakes_a_sleeper_with_the_contracts_headers(start_box):
    box = start_box("1s")
    box.deploy()
    token = box.get("/env").json()["env"]["CARLOS_ADMIN_TOKEN"]
    box.until_state("asleep")
    [timer] = box.schedule(every="3s", path="/tick?status=202")["timers"]
    tick = box.until_events("tick")[0]
    authority = f"app.localhost:{box.port}"
    assert tick["method"] == "POST"
    assert tick["headers"] == {
        "host": authority,
        "x-forwarded-host": authority,
        "x-forwarded-proto": "http",
        "authorization": f"Bearer {token}",
        "x-carlos-schedule": "job",
        "x-carlos-schedule-kind": "schedule",
        "x-carlos-schedule-at": str(int(parse_time(timer["next_at"]))),
        "user-agent": f"carlos-schedule/{__version__}",
        "content-length": "0",
        "connection": "close",
    }
    until(lambda: box.timers()[0]["last_code"] == 202)
    why = box.why()
    assert (why["last_wake"]["cause"], why["last_visit"]["path"]) == ("tick", "/env")


def test_an_apps_own_next_due_time_wakes_it(start_box):
    box = start_box("1s")
    due = int(time.time()) + 10
    box.deploy(next_due=due)
    assert box.until_events("start", 2)[1]["time"] >= due
    assert box.why()["last_wake"]["cause"] == "next-due"


def test_set_and_ls_warn_of_a_schedule_that_holds_the_instance_awake(start_box):
    box = start_box()
    box.deploy()
    loose = box.cli("schedule", "set", "--name", "loose", "--path", "/", "--every", "15m1s")
    assert WARNING not in loose + box.cli("schedule", "ls")
    tight = box.cli("schedule", "set", "--name", "tight", "--path", "/", "--every", "15m")
    assert tight.startswith("recorded tight")
    assert tight.count(WARNING) == box.cli("schedule", "ls").count(WARNING) == 1
    rows = box.json("schedule", "ls")
    assert [(row["name"], row["holds_awake"]) for row in rows] == [
        ("loose", False),
        ("tight", True),
    ]
    box.cli("schedule", "rm", "--name", "tight")
    assert WARNING not in box.cli("schedule", "ls")


def test_a_refused_tick_stands_out_with_its_code_and_target(start_box):
    box = start_box()
    box.deploy()
    for name, path in (("fine", "/tick"), ("moved", "/tick?status=302")):
        box.schedule(name, path, cron="@yearly")
        assert box.cli("schedule", "run", "--name", name).startswith("requested")
    until(lambda: all(timer["last_status"] for timer in box.timers()))
    _, fine, moved, cost = box.cli("schedule", "ls").splitlines()
    assert cost.endswith("$0.00 a month")
    assert "!" not in fine
    assert "! app refused (302 to /login)" in moved


def test_the_rhythm_survives_a_redeploy_a_repeated_set_and_a_restart(start_box):
    box = start_box()
    box.deploy()
    next_at = box.schedule(every="1h")["timers"][0]["next_at"]
    box.deploy(version="v2")
    box.schedule(every="1h")
    box.stop()
    [timer] = start_box().timers()
    assert parse_time(timer["next_at"]) - parse_time(next_at) == (3600 if timer["last_at"] else 0)


def test_fifty_sleepers_due_at_once_start_a_few_at_a_time_and_a_visitor_goes_first(start_box):
    two_cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    box = start_box(command=["taskset", "-c", two_cores, *CARLOS])
    for app in ("app", "site"):
        content = box.release(start_takes=0.1).read_bytes()
        box.call("POST", f"/apps/{app}/deploy", params={"instance": False}, content=content)
    for number in range(50):
        box.call("PUT", f"/apps/app/instances/{number}.localhost")
    box.call("PUT", "/apps/site/instances/site.localhost")
    minute = time.gmtime(time.time() + 65)
    cron = f"{minute.tm_min} {minute.tm_hour} * * *"
    [due] = {timer["next_at"] for timer in box.schedule(cron=cron)["timers"]}

    until(lambda: box.events("tick"), "the minute to turn", timeout=90)
    assert box.get(host="site.localhost").status == 200
    ticks = until(lambda: len(box.events("tick")) == 50 and box.events("tick"), timeout=90)
    assert {int(tick["headers"]["x-carlos-schedule-at"]) for tick in ticks} == {parse_time(due)}
    assert len({tick["host"] for tick in ticks}) == 50

    starts, listens = box.events("start"), box.events("listening")
    assert [start["host"] for start in starts].index("site.localhost") < 25
    for begun, start in enumerate(starts, 1):
        assert begun - sum(listen["time"] <= start["time"] for listen in listens) <= 2


def control_client(box):
    env = box.get("/env").json()["env"]
    return httpx.Client(
        transport=httpx.HTTPTransport(uds=env["CARLOS_CONTROL_SOCKET"]),
        base_url="http://carlos",
        headers={"Authorization": f"Bearer {env['CARLOS_ADMIN_TOKEN']}"},
        trust_env=False,
    )


def test_one_shots_are_set_replaced_cancelled_and_outlive_a_killed_box(start_box):
    box = start_box()
    box.deploy()
    later = format_time(time.time() + 86400)
    with control_client(box) as control:
        for name in ("kept", "dropped", "past"):
            assert control.put(f"/schedule/{name}", json={"at": later, "path": "/a"}).is_success
        assert [control.delete("/schedule/dropped").status_code for _ in "12"] == [204, 204]
        control.put("/schedule/past", json={"at": "2001-09-09T03:46:40+02:00", "path": "/b"})
    [tick] = box.until_events("tick")
    assert (tick["target"], tick["headers"]["x-carlos-schedule-at"]) == ("/b", "1000000000")
    until(lambda: len(box.timers()) == 1)
    box.stop(signal.SIGKILL)
    assert [(row["name"], row["next_at"]) for row in start_box().timers()] == [("kept", later)]


def test_the_control_socket_refuses_in_plain_text(start_box):
    box = start_box()
    box.deploy()
    box.schedule(cron="@yearly")
    good = {"at": format_time(time.time() + 399 * 86400), "path": "/"}
    far = format_time(time.time() + 401 * 86400)
    with control_client(box) as control:
        refusals = [
            (400, control.put("/schedule/x", content=b"\xff{")),
            (400, control.put("/schedule/x", json=good | {"at": 5})),
            (400, control.put("/schedule/x", json=good | {"at": "tomorrow"})),
            (400, control.put("/schedule/x", json=good | {"at": far})),
            (400, control.put("/schedule/x", json=good | {"path": "/a\r\nb: c"})),
            (400, control.put("/schedule/Bad", json=good)),
            (401, control.put("/schedule/x", json=good, headers={"Authorization": "Bearer no"})),
            (409, control.put("/schedule/job", json=good)),
            (409, control.delete("/schedule/job")),
            (404, control.get("/")),
            (405, control.get("/schedule/x")),
        ]
    assert [response.status_code for _, response in refusals] == [code for code, _ in refusals]
    assert all(r.headers["content-type"].startswith("text/plain") for _, r in refusals)
    assert [row["name"] for row in box.timers()] == ["job"]
