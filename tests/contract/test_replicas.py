"""Reading replicas that a real Litestream has written to MinIO."""

import json
import math
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from dataclasses import replace
from itertools import count

import pytest

from carlos.model.errors import Damaged, StoreDown, Unavailable
from carlos.model.records import Replica
from carlos.storage.snapshots.replicas import restore_latest
from carlos.storage.snapshots.series import Series
from carlos.storage.store import parse_store
from tests.support import data
from tests.support.etcd import require
from tests.support.minio import Minio
from tests.support.relay import Relay

NAME = "000001_20260101T000000Z"
VALUES = [1, 2, 3, 4]  # each is written by the transaction with that number
_numbers = count()


def own_file(transaction):
    return f"0000/{transaction:016x}-{transaction:016x}.ltx"


MERGED = f"0009/{1:016x}-{3:016x}.ltx"


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    require("litestream")
    server = Minio(tmp_path_factory.mktemp("minio") / "minio").start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def shipped(minio, tmp_path_factory):
    """The replica's files by name, and for each value a moment just after it was shipped."""
    directory, moments = tmp_path_factory.mktemp("shipped"), {}
    data.fill(path := directory / "app.db", 12)  # so that one file is downloaded in pieces
    replica = {"type": "s3", "bucket": "bucket", "path": "shipped", "region": "us-east-1"}
    replica |= {"endpoint": minio.env["AWS_ENDPOINT_URL"], "force-path-style": True}
    config = directory / "config.yml"
    config.write_text(json.dumps({"dbs": [{"path": str(path), "replica": replica}]}))
    env = minio.env | {"AWS_EC2_METADATA_DISABLED": "true"}
    with closing(sqlite3.connect(path)) as keeps_the_wal:
        keeps_the_wal.execute("PRAGMA journal_mode = WAL")
        keeps_the_wal.execute("SELECT count(*) FROM filler").fetchall()
        for value in VALUES:
            data.write(path, value)
            command = [shutil.which("litestream"), "replicate", "-config", config, "-once"]
            subprocess.run(command + ["-force-snapshot"] * (value == 3), env=env, check=True)
            moments[value] = time.time()
    store = parse_store("s3://bucket", minio.env)
    files = {key: store.get(f"shipped/{key}") for key in store.keys("shipped")}
    assert sorted(files) == [*map(own_file, VALUES), MERGED]
    return files, moments


@pytest.fixture
def files(shipped):
    return dict(shipped[0])


@pytest.fixture
def moments(shipped):
    return shipped[1]


@pytest.fixture
def relay(minio):
    with closing(Relay(int(minio.address.partition(":")[2]))) as relay:
        yield relay


@pytest.fixture
def restore(minio, relay, files, tmp_path):
    """Puts `files` in the store as a replica, and returns the values that it gives back."""

    def restore(until=None):
        series = Series.of_instance(parse_store("s3://bucket", minio.env), str(next(_numbers)))
        for key, content in files.items():
            series.store.put(f"{series.prefix}/replicas/{NAME}/{key}", content)
        env = minio.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.port}"}
        series = replace(series, store=parse_store("s3://bucket", env))
        (work := tmp_path / f"$HOME é {next(_numbers)}").mkdir()
        restore_latest(series, Replica(name=NAME, after=0, until=until), 0, work / "data")
        return data.read(work / "data/app.db")

    return restore


def test_a_whole_replica_gives_every_write(restore):
    assert restore() == VALUES


@pytest.mark.parametrize("last", VALUES)
def test_what_was_shipped_after_a_takeover_does_not_count(restore, moments, last):
    assert restore(until=moments[last]) == VALUES[:last]


def test_a_merged_file_stands_in_for_those_that_litestream_has_deleted(restore, files, moments):
    for transaction in (1, 2, 3):
        del files[own_file(transaction)]
    assert restore(until=moments[4]) == VALUES


@pytest.mark.parametrize("missing", [1, 2, 3])
@pytest.mark.parametrize("was_taken_over", [False, True])
def test_a_gap_is_an_error(restore, files, moments, missing, was_taken_over):
    del files[MERGED], files[own_file(missing)]
    with pytest.raises(Damaged, match=f"transaction {missing} is missing"):
        restore(until=moments[4] if was_taken_over else None)


def test_a_file_that_was_merged_after_the_takeover_does_not_hide_a_gap(restore, files, moments):
    del files[own_file(2)]
    with pytest.raises(Damaged, match="transaction 2 is missing"):
        restore(until=moments[2])


def test_a_replica_without_files_is_an_error(restore, files):
    files.clear()
    with pytest.raises(Damaged, match="transaction 1 is missing"):
        restore()


@pytest.mark.parametrize(
    "harm",
    [
        pytest.param(lambda content: b"", id="emptied"),
        pytest.param(lambda content: content[:-30], id="cut short"),
        pytest.param(lambda content: bytes(4) + content[4:], id="header"),
        pytest.param(lambda content: content[:150] + bytes(8) + content[158:], id="page"),
        pytest.param(lambda content: content[:-8] + b"checksum", id="checksum"),
    ],
)
def test_a_harmed_file_is_damage(restore, files, moments, harm):
    files[own_file(4)] = harm(files[own_file(4)])
    with pytest.raises(Damaged, match="cannot be restored"):
        restore(until=moments[4])


def test_a_cut_download_is_retried(restore, relay):
    relay.cuts = 4
    assert (restore(), relay.cuts) == (VALUES, 0)


def test_a_download_that_is_always_cut_is_an_outage_and_not_damage(restore, relay):
    relay.cuts = math.inf
    with pytest.raises(StoreDown):
        restore()


def test_a_box_without_litestream_says_what_it_needs(restore, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unavailable, match="needs litestream on the box's PATH"):
        restore()
