"""One of everything that a box stores, put in and read back through commands, the API and HTTP."""

import http.client
import json
import socket
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from tests.support import data
from tests.support.box import run_cli
from tests.support.waiting import until

APP, SECOND, SITE, SHOP, GONE = (
    f"{name}.localhost" for name in ("app", "second", "site", "shop", "gone")
)
DOMAIN = "www.example.test"
# What each listing must keep. A row may gain fields, and the rest of it may change with time.
LISTINGS = {
    "/v1/accounts": "name id created_at instances",
    "/tokens": "id name scope account app created_at",
    "/apps": "name id version instances schedules health swap block webhook created_at",
    "/apps/app/releases": None,
    "/apps/site/releases": None,
    "/apps/app/instances": "host id hibernate",
    "/apps/app/env": None,
    f"/apps/app/env?host={SECOND}": None,
    "/apps/app/secrets": None,
    "/apps/app/domains": "domain host app",
    "/apps/app/timers": "name host kind when path",
}


@dataclass
class Contents:
    listings: dict
    tokens: dict
    env: dict
    backup: int
    gone_id: str
    timers: dict
    usage: dict
    audit: list


def fill(box):
    box.deploy(version="v1")
    box.call("PATCH", "/apps/app/env", json={"set": {"COLOUR": "blue"}})
    box.call("PATCH", "/apps/app/secrets", json={"set": {"KEY": "hunter2"}})
    box.call("PATCH", "/apps/app", json={"health": "/up", "block": ["/wp-*"]})
    box.call("PUT", f"/hosts/{APP}/domains/{DOMAIN}")
    box.deploy(version="v2")
    own = {"env": {"COLOUR": "red"}, "secrets": {"KEY": "second's"}}
    box.call("PUT", f"/apps/app/instances/{SECOND}", json=own)
    box.call("PUT", f"/apps/app/instances/{GONE}")
    migration = "release: echo ran >> $CARLOS_DATA_DIR/migrations"
    box.cli("deploy", box.project(migration, version="directory"), "--app", "site")

    box.call("POST", f"{box.console}/v1/accounts", json={"name": "alice"})
    alices = f"{box.console}/v1/accounts/alice"
    box.call("POST", f"{alices}/apps/shop/deploy", content=box.release(version="a").read_bytes())
    tokens = {
        "alice": box.call("POST", f"{alices}/tokens", json={"name": "laptop"}),
        "site": box.call("POST", "/tokens", json={"app": "site"}),
        "revoked": box.call("POST", "/tokens", json={}),
    }
    box.call("DELETE", f"/tokens/{tokens['revoked']['id']}")

    for host in (APP, SECOND, SITE, SHOP, GONE):
        box.sql(f"CREATE TABLE notes AS SELECT '{host}' AS value", host)
    backup = box.call("POST", f"/hosts/{APP}/snapshots")["id"]
    box.sql("INSERT INTO notes VALUES ('after the backup')")
    gone_id = box.instance(GONE)["id"]
    box.call("DELETE", f"/apps/app/instances/{GONE}")

    box.schedule("weekly", every="7d")
    box.schedule("new-year", cron="0 9 1 1 *", tz="Europe/Paris")
    set_one_shot(box, APP, "reminder", time.time() + 86400)
    return Contents(
        listings={path: rows(box, path) for path in LISTINGS},
        tokens={name: made["token"] for name, made in tokens.items()},
        env=box.get("/env").json()["env"],
        backup=backup,
        gone_id=gone_id,
        timers=next_times(box),
        usage={row["id"]: row for row in rows(box, "/usage?since=1d")},
        audit=rows(box, "/audit"),
    )


def rows(box, path):
    return box.call("GET", box.console + path if path.startswith("/v1") else path)["items"]


def next_times(box):
    return {(timer["host"], timer["name"]): timer["next_at"] for timer in box.timers()}


def set_one_shot(box, host, name, at):
    env = box.get("/env", host=host).json()["env"]
    connection = http.client.HTTPConnection("box")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(env["CARLOS_CONTROL_SOCKET"])
    body = {"at": f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}", "path": f"/{name}"}
    token = {"Authorization": f"Bearer {env['CARLOS_ADMIN_TOKEN']}"}
    connection.request("PUT", f"/schedule/{name}", json.dumps(body), token)
    assert connection.getresponse().status == 200
    connection.close()


def write_at_home(box, host):
    box.cli("run", "--host", host, "--", "sh", "-c", f"mkdir ~/.var && echo {host} > ~/.var/notes")


def assert_home_is_there(box, host):
    assert box.cli("run", "--host", host, "--", "sh", "-c", "cat ~/.var/notes") == f"{host}\n"


def assert_all_is_there(box, contents, *, is_older=False):
    """Changes nothing, so it can be repeated at each step of an upgrade.

    A box that `is_older` than the one that was filled lacks the fields that were added since.
    """
    for path, fields in LISTINGS.items():
        before, now = contents.listings[path], rows(box, path)
        assert len(now) == len(before) > 0, path
        for old, new in zip(before, now, strict=True):
            kept = fields.split() if fields else new if is_older else old
            assert {name: new[name] for name in kept} == {name: old[name] for name in kept}, path
    assert next_times(box) == contents.timers

    versions = {APP: "v2", DOMAIN: "v2", SECOND: "v2", SITE: "directory", SHOP: "a"}
    assert {host: box.get(host=host).json()["version"] for host in versions} == versions
    assert box.sql("SELECT * FROM notes") == [[APP], ["after the backup"]]
    for host in (SECOND, SITE, SHOP):
        assert box.sql("SELECT * FROM notes", host) == [[host]]
    assert box.get(host=GONE).status == 404

    env, second = (box.get("/env", host=host).json()["env"] for host in (APP, SECOND))
    for name in ("COLOUR", "KEY", "CARLOS_INSTANCE_KEY", "CARLOS_ADMIN_TOKEN", "CARLOS_HOSTS"):
        assert env[name] == contents.env[name]
    assert (env["KEY"], second["KEY"], second["COLOUR"]) == ("hunter2", "second's", "red")

    def apps_of(name):
        headers = {"Authorization": f"Bearer {contents.tokens[name]}"}
        answer = box.api.get(f"{box.console}/v1/accounts/-/apps", headers=headers)
        return [app["name"] for app in answer.json()["items"]] if answer.is_success else answer

    assert (apps_of("alice"), apps_of("site")) == (["shop"], ["site"])
    assert apps_of("revoked").status_code == 401


def assert_usage_and_audit_are_there(box, contents):
    usage = {row["id"]: row for row in rows(box, "/usage?since=1d")}
    assert len(contents.usage) == 4
    for instance_id, before in contents.usage.items():
        for measure in ("awake_seconds", "wakes", "requests", "egress_bytes"):
            assert usage[instance_id][measure] >= before[measure] > 0
    gone, before = usage[contents.gone_id], contents.usage[contents.gone_id]
    assert (gone["awake_seconds"], gone["requests"]) == (before["awake_seconds"], 1)
    first = rows(box, "/audit")[: len(contents.audit)]
    assert [{name: row[name] for name in contents.audit[0]} for row in first] == contents.audit


def assert_all_can_be_used(box, contents, store):
    """Runs, restores, rolls back and purges. `store` is the directory that holds the store."""
    migrations = box.cli("run", "--host", SITE, "--", "sh", "-c", "cat $CARLOS_DATA_DIR/migr*")
    assert migrations == "ran\n"

    box.cli("schedule", "run", "--app", "app", "--name", "new-year", "--host", SECOND)
    box.until_events("tick", host=SECOND, target="/tick")

    pulled = box.directory / "pulled.db"
    box.cli("db", "pull", "--host", APP, "--snapshot", contents.backup, "--out", pulled)
    assert data.read(pulled) == [APP]
    box.cli("db", "restore", "--host", APP, "--snapshot", contents.backup)
    assert box.sql("SELECT * FROM notes") == [[APP]]
    assert box.call("POST", f"/hosts/{APP}/verify?all=true")["ok"]

    box.cli("rollback", "--app", "app")
    assert box.get().json()["version"] == "v1"

    login = {"CARLOS_CONSOLE": box.console, "CARLOS_TOKEN": contents.tokens["alice"]}
    deployed = run_cli("deploy", box.release(version="b"), "--app", "shop", env=login)
    assert deployed.returncode == 0, deployed.stderr
    assert box.get(host=SHOP).json()["version"] == "b"

    kept = store / "instances" / contents.gone_id
    assert any(kept.glob("snapshots/*"))
    box.call("DELETE", f"/kept/{GONE}")
    until(lambda: not any(kept.glob("snapshots/*")), "the kept snapshots to be erased")
