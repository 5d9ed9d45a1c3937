"""What stops a box from joining, and a single box's way in."""

import shutil
import time

from tests.support.box import Box, refusal, run_cli
from tests.support.ports import free_port
from tests.support.waiting import until


def test_a_box_that_cannot_join_says_why(fleet, tmp_path):
    a = fleet.start("a")

    def refused(name="b", data=tmp_path / "new", **changes):
        return fleet.refused(name, data, **changes)

    (other_key := tmp_path / "other.key").write_text("ab" * 32)
    assert "lacks the fleet's secrets key" in refused(key=None)
    assert "no.key does not exist" in refused(key=tmp_path / "no.key")
    assert "other.key is not the fleet's secrets key" in refused(key=other_key)
    assert "the name 'a' is in use" in refused("a")
    taken = {"advertise": fleet.rows()["a"]["address"], "link_listen": f"127.0.0.1:{free_port()}"}
    assert "box a already has the address" in refused(**taken)
    assert "is a local directory" in refused(store=tmp_path / "store")
    assert "the fleet's store is s3://bucket/fleet" in refused(store="s3://bucket/other")
    assert "bad etcd URL" in refused(etcd="127.0.0.1:2379")
    assert "no other box could reach" in refused(advertise="0.0.0.0:7000")
    assert f"cannot reach etcd at {(url := f'http://127.0.0.1:{free_port()}')}" in refused(etcd=url)
    assert list(fleet.rows()) == ["a"]

    fleet.stop("a")
    alone = refused(data=a.data, etcd=None, box=None, advertise=None, key=None)
    assert "belongs to a fleet" in alone


def test_the_list_of_boxes_names_one_that_cannot_be_reached(fleet):
    relay = fleet.relay(port := free_port())
    fleet.start("a", advertise=f"127.0.0.1:{relay.port}", link_listen=f"127.0.0.1:{port}")
    b = fleet.start("b")
    relay.cut()
    assert "warning: a holds its lease but does not answer" in b.cli("fleet", "list")


def test_prices_are_the_fleets_and_a_restart_with_an_old_sheet_does_not_undo_them(fleet, tmp_path):
    for price in "12":
        (tmp_path / price).write_text(f"instance_hours.price = {price}")
    fleet.start("a", rates=tmp_path / "1")
    b = fleet.start("b", rates=tmp_path / "2")
    fleet.stop("a")
    a = fleet.start("a", rates=tmp_path / "1")
    assert "another box has set newer prices" in a.log
    for box in (a, b):
        lines = box.json("bill")["lines"]
        assert [line["price"] for line in lines if line["unit"] == "hours"] == ["1", "2"]
    assert a.cli("bill").count("instance_hours from 20") == 2


def test_a_single_box_moves_in(fleet, tmp_path):
    (home := tmp_path / "single").mkdir()
    a, b = fleet.start_all("ab")
    (sheet := home / "rates.toml").write_text("instance_hours.price = 36000")
    single = Box(home, "15m", "--rates", sheet, shared=a.shared).start()
    try:
        single.cli("secrets", "set", "--app", "app", "KEY=hunter2")
        single.cli(
            "deploy",
            single.project("release: echo ran >> $CARLOS_DATA_DIR/migrations"),
            "-a",
            "app",
        )
        single.cli("instances", "create", "--host", "two.localhost")
        single.sql("CREATE TABLE kept AS SELECT 42")
        single.schedule(every="2s")
        before = single.get("/env").json()["env"]
        single.cli("accounts", "create", "alice")
        token = single.cli("tokens", "create", "--account", "alice").strip()
        single.cli("--account", "alice", "deploy", single.release(), "--app", "shop")
        assert "is running" in refusal(a.try_cli("fleet", "import", single.data))
    finally:
        single.stop()

    a.deploy("shop")
    assert "already has 'shop.localhost'" in refusal(a.try_cli("fleet", "import", single.data))
    assert [app["name"] for app in a.json("apps", "list")] == ["shop"]
    a.cli("apps", "delete", "shop")
    for _ in range(2):
        assert "apps: 2; instances: 3" in a.cli("fleet", "import", single.data)
    a.cli("--account", "alice", "instances", "delete", "--host", "shop.localhost")
    assert "apps: 2; instances: 2" in a.cli("fleet", "import", single.data)
    assert a.get(host="shop.localhost").status == 404
    assert "imported into a fleet" in refusal(single.try_cli("serve"))
    shutil.rmtree(single.data)

    assert b.sql("SELECT * FROM kept") == [[42]]
    env = b.get("/env").json()["env"]
    assert (env["KEY"], env["CARLOS_INSTANCE_KEY"]) == ("hunter2", before["CARLOS_INSTANCE_KEY"])
    assert (
        b.cli("run", "--host", "app.localhost", "--", "sh", "-c", "cat $CARLOS_DATA_DIR/m*")
        == "ran\n"
    )
    now = time.time()
    until(lambda: any(e["time"] > now for e in b.events("tick", host="two.localhost")), "a tick")
    alices = run_cli("apps", "list", env={"CARLOS_CONSOLE": b.console, "CARLOS_TOKEN": token})
    assert "shop" in alices.stdout
    lines = b.json("bill", "--account", "alice")["lines"]
    assert [line["price"] for line in lines if line["unit"] == "hours"] == ["36000", "0.01"]
    assert float(lines[0]["usd"]) > 0
    assert "create_account" in [act["action"] for act in b.json("audit")]
    assert {row["host"]: row["requests"] for row in b.json("usage", "-a", "app")}[
        "app.localhost"
    ] == 4


def test_a_new_box_is_given_its_share_of_the_sleepers(fleet):
    a = fleet.start("a", "1s", max_awake=10)
    a.deploy()
    hosts = [f"{number}.localhost" for number in range(8)]
    for number, host in enumerate(hosts):
        a.call("PUT", f"/apps/app/instances/{host}")
        a.sql(f"CREATE TABLE own AS SELECT {number}", host)
    b = fleet.start("b", "1s", max_awake=20)
    until(lambda: [row["instances"] for row in fleet.rows().values()] == [4, 5], "the moves", 90)
    assert [b.sql("SELECT * FROM own", host) for host in hosts] == [[[n]] for n in range(8)]
    assert "BOX" in a.cli("instances", "list")


def test_after_a_quick_reboot_a_box_waits_for_its_old_lease(fleet):
    a = fleet.start("a")
    a.deploy()
    fleet.kill("a")
    # As a reboot does, this changes the place that the box's presence names.
    shutil.copytree((a.data / "box").rename(a.data / "before"), a.data / "box", symlinks=True)
    shutil.rmtree(a.data / "before")
    a = fleet.start("a")
    assert "waiting up to 15s for the earlier lease" in a.log
    assert a.get().status == 200


def test_a_refusal_to_compact_is_reported(fleet):
    """The relay answers as etcd does from 3.4.42, 3.5.28 and 3.6.9, to a user who is not root."""
    relay = fleet.relay_to_etcd()
    refused = b'{"code":7,"message":"etcdserver: permission denied"}'
    relay.answers[b"/v3/kv/compaction"] = b"HTTP/1.0 403 Forbidden\r\n\r\n" + refused
    a = fleet.start("a", etcd=f"http://127.0.0.1:{relay.port}")
    until(lambda: "needs etcd's root role" in a.log, "the refusal to be logged")
    assert "needs etcd's root role" in a.cli("fleet", "list")
    examined = a.try_cli("doctor")
    assert (examined.returncode, "needs etcd's root role" in examined.stdout) == (1, True)

    b = fleet.start("b")
    assert "root role" not in b.cli("fleet", "list")
    [etcd] = [check for check in b.json("doctor") if check["name"] == "etcd"]
    assert (etcd["status"], etcd["detail"][:10]) == ("ok", "version 3.")
