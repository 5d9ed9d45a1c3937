"""What a copy's process is given, and who may make one."""

import time

import httpx

from carlos.model.times import format_time


def test_a_copy_has_variables_but_no_secrets_or_one_shots_unless_asked(start_box):
    box = start_box()
    box.deploy()
    change = {"set": {"PLAIN": "app"}, "secrets": {"OF_APP": "app's secret"}}
    box.call("PATCH", "/apps/app/env", json=change)
    own = {"env": {"OWN": "1"}, "secrets": {"OF_SOURCE": "own secret"}}
    box.call("PUT", "/apps/app/instances/h.localhost", json=own)
    box.sql("CREATE TABLE notes AS SELECT 'A'", "h.localhost")
    create = ["instances", "create", "--from", "h.localhost", "--host"]
    box.cli(*create, "safe.localhost", "--env", "MORE=1")
    box.cli(*create, "full.localhost", "--with-secrets", "--with-schedules")

    def given(host):
        env = box.get("/env", host=host).json()["env"]
        transport = httpx.HTTPTransport(uds=env["CARLOS_CONTROL_SOCKET"])
        with httpx.Client(transport=transport, trust_env=False) as control:
            control.put(
                "http://box/schedule/remind",
                headers={"Authorization": f"Bearer {env['CARLOS_ADMIN_TOKEN']}"},
                json={"at": format_time(time.time() + 9000), "path": "/remind"},
            ).raise_for_status()
        assert box.sql("SELECT * FROM notes", host) == [["A"]]
        return env.keys() & {"PLAIN", "OF_APP", "OWN", "OF_SOURCE", "MORE", "LATER"}

    assert given("safe.localhost") == {"PLAIN", "OWN", "MORE"}
    assert given("full.localhost") == {"PLAIN", "OWN", "OF_APP", "OF_SOURCE"}
    assert [timer["host"] for timer in box.timers()] == ["full.localhost"]
    on_copy = {"params": {"host": "safe.localhost"}}
    box.call("PATCH", "/apps/app/secrets", json={"set": {"LATER": "a test key"}}, **on_copy)
    assert given("safe.localhost") == {"PLAIN", "OWN", "MORE", "LATER"}
    listed = box.call("GET", "/apps/app/secrets", **on_copy)["items"]
    assert [row["name"] for row in listed] == ["LATER"]
    assert "safe.localhost is a copy of h.localhost" in box.cli("instances", "list")

    box.deploy("other")
    token = box.cli("tokens", "create", "--app", "other", "--name", "ci").split()[0]
    response = box.api.put(
        "/apps/other/instances/taken.localhost",
        json={"from": "h.localhost"},
        headers={"Authorization": f"Bearer {token}"},
    )
    assert (response.status_code, "no instance at 'h.localhost'" in response.text) == (404, True)
