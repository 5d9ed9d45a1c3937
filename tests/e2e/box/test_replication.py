"""Litestream on a single box with an S3 store."""

import asyncio
import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from carlos.base.process.launch_records import LaunchRecords
from carlos.base.process.tree import all_processes
from carlos.model.errors import Damaged
from carlos.storage.box_files import BOX_SERIES
from carlos.storage.snapshots.restore import restore_newest
from carlos.storage.snapshots.series import Series
from carlos.storage.store import parse_store
from tests.support import data
from tests.support.etcd import require
from tests.support.minio import Minio
from tests.support.waiting import until

STORE = "--store", "s3://bucket"


@pytest.fixture
def minio(tmp_path):
    require("litestream")
    server = Minio(tmp_path / "minio").start()
    yield server
    server.stop()


def replicas(minio):
    return list(minio.directory.glob("bucket/instances/*/replicas/*/replica.json"))


def litestreams(box):
    found = []
    for process in all_processes():
        with suppress(OSError):
            if (
                bytes(box.data / "box/incoming")
                in Path(f"/proc/{process.pid}/cmdline").read_bytes()
            ):
                found.append(process.pid)
    return found


def is_open_elsewhere(path):
    for process in all_processes():
        with suppress(OSError):
            descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
            if process.pid != os.getpid() and path in map(Path.readlink, descriptors):
                return True
    return False


def until_shipped(box, value):
    box.sql(f"INSERT INTO notes VALUES ({value})")
    box.until_uploaded()


def declarations(catalog):
    with closing(sqlite3.connect(catalog)) as db:
        return db.execute("SELECT * FROM entries WHERE key LIKE 'declared/%'").fetchall()


def replica_is_as_new_as(box):
    with closing(sqlite3.connect(box.data / "box/catalog.db")) as db:
        query = "SELECT value ->> '$.replica.after' FROM entries WHERE key LIKE 'status/data/%'"
        return db.execute(query).fetchone()[0]


def is_catalog_stored(box, minio):
    series = Series(parse_store(STORE[1], minio.env), BOX_SERIES)
    with TemporaryDirectory() as directory, suppress(Damaged):
        restore_newest(series, stored := Path(directory, "box"))
        return declarations(stored / "catalog.db") == declarations(box.data / "box/catalog.db")


def test_no_lag_is_shown_only_once_the_last_write_is_in_the_store(minio, start_box):
    def shipments():
        return len(list(minio.directory.glob("bucket/instances/*/replicas/*/0000/*")))

    box = start_box("15m", *STORE, env=minio.env)
    box.deploy()
    box.sql("CREATE TABLE notes (value)")
    for value in range(3):
        before = shipments()
        until_shipped(box, value)
        assert shipments() > before


def test_the_lag_stays_through_a_sleep_while_the_store_is_down(minio, start_box):
    box = start_box("1s", *STORE, env=minio.env)
    box.deploy()
    minio.stop()
    box.sql("CREATE TABLE notes (value)")

    lags = []

    def is_parked():
        is_queued = any(box.data.glob("apps/*/instances/*/outbox/*_park_*"))
        lags.append(box.instance()["upload_lag_seconds"])
        return is_queued

    until(is_parked)
    assert None not in lags
    assert lags[-1] == max(lags)


def test_a_restore_ends_the_lag_of_the_writes_that_it_replaces(minio, start_box):
    box = start_box("15m", *STORE, env=minio.env)
    box.deploy()
    box.sql("CREATE TABLE notes (value)")
    box.cli("db", "backup")
    for _ in range(2):  # the second write is the first of a wake, so no replica has it yet
        box.sql("INSERT INTO notes VALUES (1)")
        box.call("POST", "/hosts/app.localhost/restore", json={"snapshot": 1})
    box.until_uploaded()
    assert box.instance()["state"] == "asleep"


def test_a_lost_box_comes_back_with_writes_that_no_snapshot_has(minio, start_box):
    box = start_box("15m", *STORE, env=minio.env)
    box.deploy()
    box.sql("CREATE TABLE notes (value)")
    until_shipped(box, 1)
    box.cli("db", "backup")
    assert replica_is_as_new_as(box) == 1  # or a crash during the upload would let the backup win
    until_shipped(box, 2)
    until(lambda: is_catalog_stored(box, minio), "the catalog, which follows a second later")
    box.stop(9)
    asyncio.run(LaunchRecords(box.data / "box/running", 0).stop_leftovers())
    shutil.rmtree(box.data)

    box = start_box("1s", *STORE, "--recover", env=minio.env)
    assert box.sql("SELECT * FROM notes") == [[1], [2]]
    box.until_parked()
    until(lambda: not replicas(minio), "the replica to give way to the snapshot")
    assert litestreams(box) == []


def test_a_backup_that_outlasts_a_sleep_does_not_displace_later_writes(minio, start_box):
    box = start_box("1s", *STORE, env=minio.env)
    box.deploy()
    (visit := box.connect()).request("GET", "/?gate=leave", headers={"Host": "app.localhost"})
    box.sql("CREATE TABLE notes (value)")
    until_shipped(box, 1)
    directory = Path(box.instance()["data_dir"])
    data.write(last := directory / "z.db", "read last")
    with closing(sqlite3.connect(last)) as lock:
        lock.execute("BEGIN EXCLUSIVE")
        backup = box.start_cli("db", "backup")
        until(lambda: is_open_elsewhere(last), "the backup to have passed app.db")
        until_shipped(box, 2)
        box.open_gate("leave")
        assert visit.getresponse().status == 200
        box.until_state("asleep")
        data.wreck(directory / "app.db")  # so that the replica alone has the second write
    backup.communicate()
    assert backup.returncode == 0
    assert box.sql("SELECT * FROM notes") == [[1], [2]]


def test_a_wake_that_only_reads_ships_nothing(minio, start_box):
    box = start_box("2s", *STORE, env=minio.env)
    box.deploy()
    box.sql("CREATE TABLE notes (value)")
    until(lambda: litestreams(box), "Litestream")
    parked = box.until_parked()
    assert box.request("POST", "/sql?takes=1", "SELECT * FROM notes").json() == []
    assert litestreams(box) == []
    assert box.until_parked() == parked


def test_a_link_in_place_of_the_database_ships_nothing_of_anothers(minio, start_box):
    box = start_box("15m", *STORE, env=minio.env)
    box.deploy("neighbour")
    box.sql("CREATE TABLE secrets (text)", "neighbour.localhost")
    until(lambda: replicas(minio), "the neighbour's replica")
    box.deploy()
    theirs = Path(box.instance("neighbour.localhost")["data_dir"], "app.db")
    box.cli("run", "--host", "app.localhost", "--", "sh", "-c", f"ln -s {theirs} $CARLOS_DB")
    until(lambda: "not reaching the store" in str(box.instance()["data_problems"]), "the refusal")
    assert not any(minio.directory.glob(f"bucket/instances/{box.instance()['id']}/replicas/*"))


def test_a_damaged_replica_gives_way_to_the_snapshot_and_stays_in_the_store(minio, start_box):
    box = start_box("15m", *STORE, env=minio.env)
    box.deploy()
    box.sql("CREATE TABLE notes (value)")
    box.cli("db", "backup")
    until_shipped(box, 1)
    directory = Path(box.instance()["data_dir"])
    box.stop(9)
    asyncio.run(LaunchRecords(box.data / "box/running", 0).stop_leftovers())
    shutil.rmtree(directory)
    store = parse_store(STORE[1], minio.env)
    for key in store.keys("instances"):
        if key.endswith(".ltx"):
            content = store.get(f"instances/{key}")
            store.put(f"instances/{key}", content[:150] + bytes(8) + content[158:])

    box = start_box("1s", *STORE, env=minio.env)
    assert box.sql("SELECT * FROM notes") == []
    assert "cannot be restored" in box.instance()["notices"][0]["text"]
    box.until_parked()
    assert replicas(minio)


def test_an_app_can_do_without(minio, start_box):
    box = start_box("15m", *STORE, env=minio.env)
    box.deploy()
    box.sql("CREATE TABLE notes (value)")
    until(lambda: litestreams(box), "Litestream")
    box.cli("apps", "set", "--no-replicate")
    box.until_events("listening", 2)
    assert box.sql("PRAGMA journal_mode = DELETE") == [["delete"]]
    assert box.request("POST", "/sql?takes=1", "SELECT 1").json() == [[1]]
    assert litestreams(box) == []
