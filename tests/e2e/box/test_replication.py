"""Saving an awake instance's writes to an S3 store, on a single box."""

import asyncio
import os
import shutil
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from carlos.base.process.tree import LaunchRecords
from carlos.model.errors import Damaged
from carlos.storage.box_files import BOX_SERIES
from carlos.storage.log.history import restore_moment
from carlos.storage.snapshots.restore import restore_newest
from carlos.storage.snapshots.series import Series
from carlos.storage.store import parse_store
from tests.support import data
from tests.support.box import APP_SOURCE
from tests.support.etcd import require
from tests.support.released import released_command
from tests.support.waiting import until

STORE = "--store", "s3://bucket"


def replicas(minio):
    return list(minio.directory.glob("bucket/instances/*/replicas/*/replica.json"))


def snapshots(box):
    return box.call("GET", "/hosts/app.localhost/snapshots")["items"]


@contextmanager
def never_still(database, link):
    """Keeps a snapshot copying this database. Through a link elsewhere, the log hears nothing."""
    link.hardlink_to(database)
    is_over = threading.Event()

    def keep_touching():
        while not is_over.wait(0.001):
            os.utime(link)

    with closing(sqlite3.connect(database)) as lock, ThreadPoolExecutor(1) as pool:
        lock.execute("BEGIN EXCLUSIVE")
        pool.submit(keep_touching)
        try:
            yield
        finally:
            is_over.set()


def is_being_copied(box, content):
    with suppress(FileNotFoundError):
        return any(content in copy.read_bytes() for copy in box.data.rglob("duplicate.raw"))


def until_saved(box, value):
    box.sql(f"INSERT INTO notes VALUES ({value})")
    box.until_uploaded()


def run_as_the_app(box, script):
    box.cli("run", "--", "sh", "-ec", f'cd "$CARLOS_DATA_DIR"; {script}')


def declarations(catalog):
    with closing(sqlite3.connect(catalog)) as db:
        return db.execute("SELECT * FROM entries WHERE key LIKE 'declared/%'").fetchall()


def newest_in_store(minio, prefix, name, read, restore=restore_moment):
    """What `read` finds in one file of a series' latest moment. None if there is none."""
    with TemporaryDirectory() as directory, suppress(Damaged):
        series = Series(parse_store(STORE[1], minio.env), prefix)
        restore(series, stored := Path(directory, "stored"))
        return read(stored / name)


def stored_notes(box, minio, restore=restore_moment):
    return newest_in_store(minio, f"instances/{box.instance()['id']}", "app.db", data.read, restore)


def until_catalog_is_stored(box, minio):
    declared = declarations(box.data / "box/catalog.db")
    until(lambda: newest_in_store(minio, BOX_SERIES, "catalog.db", declarations) == declared)


def kill(box):
    box.stop(9)
    asyncio.run(LaunchRecords(box.data / "box/running", 0).stop_leftovers())


def recovered(box, minio, start_box, idle="15m"):
    """Kills the box, deletes its disk, and starts another from the store."""
    until_catalog_is_stored(box, minio)
    kill(box)
    shutil.rmtree(box.data)
    return start_box(idle, *STORE, "--recover", env=minio.env)


@pytest.fixture
def box(minio, start_box):
    """A box whose app is awake, and has an empty table."""
    box = start_box("15m", *STORE, env=minio.env)
    box.deploy()
    box.sql("CREATE TABLE notes (value)")
    return box


def test_no_lag_is_shown_only_once_the_last_write_is_in_the_store(minio, box):
    for value in range(3):
        until_saved(box, value)
        assert stored_notes(box, minio) == list(range(value + 1))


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


def test_a_restore_ends_the_lag_of_the_writes_that_it_replaces(box):
    backup = box.call("POST", "/hosts/app.localhost/snapshots")
    for _ in range(2):  # the second write is the first of a wake
        box.sql("INSERT INTO notes VALUES (1)")
        box.call("POST", "/hosts/app.localhost/restore", json={"snapshot": backup["id"]})
    box.until_uploaded()
    assert box.instance()["state"] == "asleep"


def test_a_lost_box_comes_back_with_writes_that_no_park_or_backup_has(minio, box, start_box):
    until_saved(box, 1)
    box.cli("db", "backup")
    until_saved(box, 2)
    assert recovered(box, minio, start_box).sql("SELECT * FROM notes") == [[1], [2]]
    assert not any(minio.directory.glob("bucket/instances/*/replicas"))


def test_a_backup_that_outlasts_a_sleep_does_not_displace_later_writes(minio, start_box):
    box = start_box("1s", *STORE, env=minio.env)
    box.deploy()
    (visit := box.connect()).request("GET", "/?gate=leave", headers={"Host": "app.localhost"})
    box.sql("CREATE TABLE notes (value)")
    data.write(last := Path(box.instance()["data_dir"], "z.db"), "read last")
    until_saved(box, 1)
    with never_still(last, box.directory / "link"):
        backup = box.start_cli("db", "backup")
        until(lambda: is_being_copied(box, b"read last"), "a snapshot to have passed app.db")
        box.sql("INSERT INTO notes VALUES (2)")
        box.open_gate("leave")
        assert visit.getresponse().status == 200
        box.until_state("asleep")
    backup.communicate()
    assert backup.returncode == 0
    box.until_parked()
    assert stored_notes(box, minio) == stored_notes(box, minio, restore_newest) == [1, 2]


def test_a_wake_that_only_reads_saves_nothing(minio, start_box):
    box = start_box("2s", *STORE, env=minio.env)
    box.deploy()
    box.sql("CREATE TABLE notes (value)")
    parked = box.until_parked()
    assert box.request("POST", "/sql?takes=1", "SELECT * FROM notes").json() == []
    assert box.until_parked() == parked


def test_a_link_in_place_of_the_database_saves_nothing_of_anothers(minio, start_box):
    box = start_box("15m", *STORE, env=minio.env)
    box.deploy("neighbour")
    box.sql("CREATE TABLE secrets (text)", "neighbour.localhost")
    box.deploy()
    theirs = Path(box.instance("neighbour.localhost")["data_dir"], "app.db")
    box.cli("run", "--host", "app.localhost", "--", "sh", "-c", f"ln -s {theirs} $CARLOS_DB")
    box.until_uploaded()
    prefix = f"instances/{box.instance()['id']}"
    assert newest_in_store(minio, prefix, "app.db", Path.readlink) == theirs
    assert not any(minio.directory.glob(f"bucket/{prefix}/chunks"))


def test_an_app_can_do_without(minio, box):
    box.cli("apps", "set", "--no-replicate")
    box.until_events("listening", 2)
    box.until_uploaded()
    before = snapshots(box)
    box.sql("INSERT INTO notes VALUES (1)")
    assert box.request("POST", "/sql?takes=2", "SELECT * FROM notes").json() == [[1]]
    assert (snapshots(box), stored_notes(box, minio)) == (before, [])


# What an app may do with its own database while that is being saved.


def test_steady_writes_in_wal_mode_survive_the_loss_of_the_box(minio, start_box, tmp_path):
    box = start_box("15m", *STORE, env=minio.env)
    box.cli("env", "set", "--app", "app", "JOURNAL=WAL")
    program = f"#!{sys.executable} -S\n{APP_SOURCE.with_name('writer.py').read_text()}"
    box.call("POST", "/apps/app/deploy", params={"version": "v1"}, content=program)
    until_catalog_is_stored(box, minio)
    acknowledged = []
    while not acknowledged or acknowledged[-1] - acknowledged[0] < 12:
        assert box.request("PUT", f"/{len(acknowledged)}").status == 200
        acknowledged.append(time.monotonic())
        time.sleep(0.005)

    assert recovered(box, minio, start_box).get("/all").json() == list(range(len(acknowledged)))


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_an_app_restores_its_own_backup_by_a_rename(minio, box, start_box, mode):
    box.until_uploaded()
    assert box.sql(f"PRAGMA journal_mode = {mode}") == [[mode]]
    until_saved(box, 1)
    run_as_the_app(box, "cp app.db backup.db")
    until_saved(box, 2)
    run_as_the_app(box, "mv backup.db app.db")
    assert box.sql("SELECT * FROM notes") == [[1]]
    until_saved(box, 3)
    assert (box.sql("PRAGMA integrity_check"), box.instance()["notices"]) == ([["ok"]], [])
    assert recovered(box, minio, start_box).sql("SELECT * FROM notes") == [[1], [3]]


def test_an_app_in_the_default_journal_mode_copies_its_own_database(box):
    until_saved(box, 0)
    for value in range(1, 51):
        box.sql(f"INSERT INTO notes VALUES ({value})")
    run_as_the_app(box, "cp app.db copy.db")
    assert data.read(Path(box.instance()["data_dir"], "copy.db")) == list(range(51))
    assert box.sql("SELECT name FROM sqlite_master") == [["notes"]]


def test_an_app_sets_its_journal_mode_before_each_write(minio, box):
    for value in range(20):
        assert box.sql("PRAGMA journal_mode = DELETE") == [["delete"]]
        box.sql(f"INSERT INTO notes VALUES ({value})")
        if value % 5 == 0:
            box.until_uploaded()
    box.until_uploaded()
    assert stored_notes(box, minio) == list(range(20))


# The replicas that the released version left in the store.


@pytest.fixture
def old_box(minio, start_box):
    """A box of the released version, with an empty table in a snapshot and a row in a replica."""
    require("litestream")
    box = start_box("15m", *STORE, env=minio.env, command=released_command())
    box.deploy()
    box.sql("CREATE TABLE notes (value)")
    box.until_uploaded()
    box.cli("db", "backup")
    until_saved(box, 1)
    assert (len(replicas(minio)), stored_notes(box, minio)) == (1, [])
    return box


def test_a_replica_is_recovered_and_then_gives_way_to_a_snapshot(minio, old_box, start_box):
    box = recovered(old_box, minio, start_box, "1s")
    assert box.sql("SELECT * FROM notes") == [[1]]
    box.until_parked()
    until(lambda: not replicas(minio), "the replica to give way to the snapshot")
    assert stored_notes(box, minio, restore_newest) == [1]


def spoil_each(store, keys):
    for key in keys:
        content = store.get(key)
        store.put(key, content[:150] + bytes(8) + content[158:])


def lose_the_first(store, keys):
    store.delete([key for key in keys if f"/{1:016x}-" in key])


@pytest.mark.parametrize("harm", [spoil_each, lose_the_first])
def test_a_damaged_replica_gives_way_to_the_snapshot_and_stays_in_the_store(
    minio, old_box, start_box, harm
):
    directory = Path(old_box.instance()["data_dir"])
    kill(old_box)
    shutil.rmtree(directory)
    store = parse_store(STORE[1], minio.env)
    harm(store, [f"instances/{key}" for key in store.keys("instances") if key.endswith(".ltx")])

    box = start_box("1s", *STORE, env=minio.env)
    assert box.sql("SELECT * FROM notes") == []
    assert "cannot be restored" in box.instance()["notices"][0]["text"]
    box.until_parked()
    assert replicas(minio)


def test_a_box_that_still_has_its_copy_needs_no_litestream(minio, old_box, start_box):
    kill(old_box)
    box = start_box("1s", *STORE, env=minio.env | {"PATH": os.defpath})
    until(lambda: not replicas(minio), "the replica to give way, with no visit")
    assert stored_notes(box, minio, restore_newest) == [1]
