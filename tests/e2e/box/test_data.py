"""The db commands and recovery, against real boxes."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from carlos.model.times import format_time
from tests.support import data
from tests.support.box import refusal, run_cli
from tests.support.minio import Minio
from tests.support.waiting import until

ANY_PORT = ["--listen", "127.0.0.1:0", "--console-listen", "127.0.0.1:0"]


def with_notes(box, *values):
    box.deploy()
    box.sql("CREATE TABLE notes (value)")
    for value in values:
        box.sql(f"INSERT INTO notes VALUES ('{value}')")
    return Path(box.instance()["data_dir"])


def notes(box):
    return [value for (value,) in box.sql("SELECT value FROM notes")]


@pytest.fixture
def minio(tmp_path):
    server = Minio(tmp_path / "minio").start()
    yield server
    server.stop()


def test_a_restore_leaves_no_old_wal_to_replay_and_can_be_undone(start_box):
    box = start_box()
    directory = with_notes(box, "A")
    assert "snapshot 1 of app.localhost is in the store" in box.cli("db", "backup")
    data.leave_in_wal(directory / "app.db", "B")
    os.kill(box.get().json()["pid"], signal.SIGKILL)
    box.until_state("asleep")
    said = box.cli("db", "restore", "--host", "app.localhost", "--snapshot", "1")
    assert list(data.tree(directory)) == ["app.db"]
    assert notes(box) == ["A"]
    box.cli(*said.partition("to undo: carlos ")[2].split())
    assert notes(box) == ["A", "B"]
    assert "before-restore" in box.cli("db", "snapshots")


def test_import_takes_rows_in_a_wal_keeps_other_files_and_pull_returns_them(start_box, tmp_path):
    box = start_box()
    directory = with_notes(box, "old")
    (directory / "photo").write_text("kept")
    source = tmp_path / "my data?.db"
    data.write(source, "A")
    data.leave_in_wal(source, "B")
    said = box.cli("db", "import", "--file", source)
    assert (notes(box), (directory / "photo").read_text()) == (["A", "B"], "kept")
    box.cli("db", "pull", "--out", "now.db")
    box.cli("db", "pull", "--out", "then.db", "--snapshot", said.split()[-1])
    assert [data.read(tmp_path / name) for name in ("now.db", "then.db")] == [["A", "B"], ["old"]]
    assert "already exists" in refusal(box.try_cli("db", "pull", "--out", "now.db"))


@pytest.mark.parametrize("name", ["copy", "copy.tar"])
def test_a_whole_directory_moves_from_one_instance_to_another(start_box, name):
    box = start_box()
    directory = with_notes(box, "A")
    (directory / "media").mkdir()
    (directory / "media" / "photo").write_text("hello")
    box.cli("db", "pull", "--dir", name)
    box.cli("instances", "create", "--host", "two.localhost")
    box.cli("db", "import", "--host", "two.localhost", "--dir", "--file", name)
    other = Path(box.instance("two.localhost")["data_dir"])
    assert (data.read(other / "app.db"), (other / "media/photo").read_text()) == (["A"], "hello")


def test_bad_input_leaves_the_data_and_the_process_as_they_were(start_box, tmp_path):
    box = start_box()
    with_notes(box, "A")
    pid = box.get().json()["pid"]
    (tmp_path / "text").write_text("id,name\n")
    (tmp_path / "empty").touch()
    data.write(tmp_path / "broken", "x")
    data.wreck(tmp_path / "broken")
    for name, cause in {"text": "not a SQLite", "empty": "empty", "broken": "damaged"}.items():
        assert cause in refusal(box.try_cli("db", "import", "--file", name))
        response = box.api.put("/hosts/app.localhost/data", content=(tmp_path / name).read_bytes())
        assert (response.status_code, cause in response.text) == (400, True)
    assert "not a tar" in refusal(box.try_cli("db", "import", "--dir", "text"))
    assert "does not exist" in refusal(box.try_cli("db", "import", "--file", "nothing"))
    assert "no snapshot 9" in refusal(box.try_cli("db", "restore", "--snapshot", "9"))

    box.cli("db", "backup")
    os.truncate(*box.data.glob("store/instances/*/chunks/*/*"), 30)
    assert "of snapshot 1" in refusal(box.try_cli("db", "restore", "--snapshot", "1"))
    assert "is damaged" in refusal(box.try_cli("db", "verify"))
    assert (notes(box), box.get().json()["pid"]) == (["A"], pid)


def test_a_disk_that_takes_no_more_gives_an_error_and_loses_nothing(start_box, tmp_path):
    box = start_box()
    directory = with_notes(box, "A")
    box.cli("db", "backup")
    data.fill(directory / "app.db", 6)
    data.fill(tmp_path / "large.db", 6)
    children = Path(f"/proc/{box.process.pid}/task/{box.process.pid}/children").read_text()
    (of_jobs,) = (
        pid for pid in children.split() if "forker" in Path(f"/proc/{pid}/cmdline").read_text()
    )
    for pid in (box.process.pid, int(of_jobs)):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (1_000_000, resource.RLIM_INFINITY))
    assert "app.db" in refusal(box.try_cli("db", "backup"))
    assert "File too large" in refusal(box.try_cli("db", "import", "--file", "large.db"))
    assert "app.db" in refusal(box.try_cli("db", "restore"))  # which first copies it, to compare
    assert "File too large" in refusal(box.try_cli("db", "restore", "--snapshot", "1"))
    assert (notes(box), box.sql("SELECT count(*) > 0 FROM filler")) == (["A"], [[1]])
    assert [row["id"] for row in box.json("db", "snapshots")] == [1]


def test_a_member_is_told_where_the_data_went_and_a_visitor_is_not(start_box):
    box = start_box("1s")
    directory = with_notes(box, "A")
    saved_at = box.until_parked()["taken_at"]
    data.wreck(directory / "app.db")
    assert notes(box) == ["A"]
    for shown in (box.cli("instances", "list"), box.log):
        assert f"the data went back to {saved_at}" in shown

    box.until_parked()
    shutil.rmtree(box.data / "store" / "instances")
    (directory / "app.db").unlink()
    response = box.get()
    assert (response.status, b"snapshot" in response.body) == (503, False)
    assert "there is no snapshot" in box.cli("instances", "list")


def run_the_docs_recipe(box, out):
    page = (Path(__file__).parents[3] / "docs" / "snapshot-format.md").read_text()
    recipe = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1]
    recipe = recipe.replace("shop.example.com", "app.localhost").replace("/tmp", str(out))
    out.mkdir()
    subprocess.run(["sh", "-ec", recipe], cwd=box.data / "store", check=True)
    return data.read(out / "app.db")


@pytest.mark.skipif(not shutil.which("zstd"), reason="needs zstd")
def test_the_docs_recipe_gets_a_database_out_of_the_store(start_box, tmp_path):
    box = start_box()
    directory = with_notes(box)
    box.call("PATCH", "/apps/app", json={"confirm_writes": True})
    box.sql("INSERT INTO notes VALUES ('A')")
    assert run_the_docs_recipe(box, tmp_path / "log") == ["A"]

    data.fill(directory / "app.db", 6)
    (directory / "media").mkdir()
    for number in range(40):
        (directory / "media" / str(number)).write_text(f"small file {number}")
    box.cli("db", "backup")
    # An earlier instance at the same host, with an id that sorts last.
    (series,) = box.data.glob("store/instances/*")
    (manifest,) = series.glob("snapshots/*.json")
    assert json.loads(manifest.read_text())["format"] == 2
    (earlier := series.with_name("f" * 16) / "snapshots").mkdir(parents=True)
    shutil.copy(manifest, earlier / re.sub(r"_\d{8}T", "_20200101T", manifest.name))
    assert run_the_docs_recipe(box, tmp_path / "snapshot") == ["A"]
    assert data.tree(tmp_path / "snapshot/files/media") == data.tree(directory / "media")

    (directory / "media" / "1").unlink()
    (directory / "media" / "2").write_text("changed")
    data.leave_in_wal(directory / "app.db", "B")
    box.get()  # its answer waits for those writes
    assert run_the_docs_recipe(box, tmp_path / "later") == ["A", "B"]
    assert data.tree(tmp_path / "later/files/media") == data.tree(directory / "media")


@pytest.mark.parametrize("kind", ["directory", "s3"])
def test_a_box_is_recovered_on_an_empty_machine(start_box, tmp_path, request, kind):
    env = request.getfixturevalue("minio").env if kind == "s3" else {}
    store = ["--store", "s3://bucket/some/prefix" if kind == "s3" else tmp_path / "store"]
    box = start_box("1s", *store, env=env)
    with_notes(box, "A")
    box.schedule(every="1d")
    secrets = box.get("/env").json()["env"]
    box.until_parked()
    timers = box.timers()
    key = shutil.copy(box.data / "box" / "secret.key", tmp_path)
    elsewhere = ["serve", *ANY_PORT, "--data", tmp_path / "probe", *store]
    assert "belongs to another box" in refusal(run_cli(*elsewhere, env=env))
    assert box.stop() == 0
    old_machine = box.data.rename(tmp_path / "old")

    box = start_box("1s", *store, "--recover", "--key", key, env=env)
    assert (box.timers(), notes(box)) == (timers, ["A"])
    assert box.get("/env").json()["env"]["CARLOS_INSTANCE_KEY"] == secrets["CARLOS_INSTANCE_KEY"]
    revived = run_cli("serve", *ANY_PORT, "--data", old_machine, env=env)
    assert "has been recovered elsewhere" in refusal(revived)
    assert "the box was recovered" in box.cli("instances", "list")
    box.sql("INSERT INTO notes VALUES ('B')")
    assert box.until_parked()["epoch"] == 2
    box.cli("db", "verify", "--all")
    box.stop(signal.SIGKILL)
    assert "already holds a box" in refusal(box.try_cli("serve", *ANY_PORT, "--recover"))
    shutil.rmtree(box.data)

    box = start_box("1s", *store, "--recover", env=env)
    assert notes(box) == ["A", "B"]
    assert "without the box's key" in box.cli("instances", "list")
    box.stop()
    with (box.data / "box" / "secret.key").open("a") as keys:
        keys.write(Path(key).read_text())
    box = start_box(env=env)
    assert box.get("/env").json()["env"]["CARLOS_INSTANCE_KEY"] == secrets["CARLOS_INSTANCE_KEY"]
    assert box.json("db", "backup")["epoch"] == 3


def test_commands_warn_of_a_snapshot_that_holds_a_damaged_database(start_box):
    box = start_box("15m")
    directory = with_notes(box, "A")
    assert "warning" not in box.cli("db", "backup") + box.cli("db", "verify")
    box.sql("PRAGMA wal_checkpoint(TRUNCATE)")
    data.wreck(directory / "app.db")
    assert "holds a damaged database" in box.cli("db", "backup")
    assert "holds a damaged database" in refusal(box.try_cli("db", "verify"))
    copied = box.cli(
        "instances",
        "create",
        "--host",
        "c.localhost",
        "--from",
        "app.localhost",
        "--at",
        format_time(time.time(), milliseconds=True),
    )
    assert "warning: app.db was damaged at that moment" in copied
    box.cli("instances", "delete", "--host", "c.localhost")
    assert "try --dir" in refusal(box.try_cli("db", "pull", "--out", "pulled.db"))
    newest = str(box.json("db", "snapshots")[0]["id"])
    assert "holds a damaged database" in box.cli("db", "restore", "--snapshot", newest)


def test_apps_serve_sleep_and_restart_while_s3_is_down(start_box, minio):
    box = start_box("1s", "--store", "s3://bucket", env=minio.env)
    with_notes(box, "A")
    box.until_parked()
    minio.stop()
    box.sql("INSERT INTO notes VALUES ('B')")
    until(lambda: (row := box.instance())["store_error"] and row["upload_lag_seconds"])
    assert re.search("upload pending(?s:.*)cannot reach the store", box.cli("instances", "list"))
    box.stop()
    box = start_box("1s", env=minio.env)
    assert notes(box) == ["A", "B"]

    minio.start()
    box.until_parked()
    shutil.rmtree(box.instance()["data_dir"])
    assert notes(box) == ["A", "B"]


def test_an_unmounted_store_is_down_and_not_empty(start_box, tmp_path):
    box = start_box("1s", "--store", store := tmp_path / "mount")
    directory = with_notes(box, "A")
    box.stop()
    store.rename(tmp_path / "unmounted")
    store.mkdir()
    box = start_box("1s", "--disk-budget", "0")
    box.sql("INSERT INTO notes VALUES ('B')")
    until(lambda: box.instance()["upload_lag_seconds"])
    assert "has lost its store.json" in box.cli("instances", "list")
    assert (list(store.iterdir()), directory.exists()) == ([], True)
    (tmp_path / "unmounted").rename(store)
    until(lambda: not directory.exists(), "the local copy to be dropped")
    assert (notes(box), box.instance()["notices"]) == (["A", "B"], [])


def test_a_store_that_is_set_up_wrongly_stops_the_start(tmp_path, minio):
    def serve(store="s3://bucket", **changes):
        arguments = ["serve", *ANY_PORT, "--data", tmp_path / "data", "--store", store]
        return refusal(run_cli(*arguments, env=minio.env | changes))

    assert "check AWS_SECRET_ACCESS_KEY" in serve(AWS_SECRET_ACCESS_KEY="wrong")
    assert "check AWS_ACCESS_KEY_ID" in serve(AWS_ACCESS_KEY_ID="wrong")
    assert "needs keys" in serve(AWS_ACCESS_KEY_ID="")
    assert "create the bucket" in serve("s3://other")
    assert "bad store" in serve("gs://bucket")
    assert "overlaps" in serve(tmp_path / "data" / "apps")
