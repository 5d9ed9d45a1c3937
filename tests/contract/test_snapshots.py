"""The snapshot format, against real files and a directory store."""

import io
import json
import os
import random
import sqlite3
import tarfile
from contextlib import closing
from dataclasses import replace
from itertools import count

import pytest

from carlos.base.files import NewerFormat
from carlos.base.trees import unpack
from carlos.model.errors import BadInput, Damaged, TooLarge
from carlos.model.snapshots import Contents, Snapshot
from carlos.storage.snapshots import manifest as manifests
from carlos.storage.snapshots.capture import Order, capture
from carlos.storage.snapshots.examine import Difference, compare, examine
from carlos.storage.snapshots.export import export_directory
from carlos.storage.snapshots.manifest import MANIFEST
from carlos.storage.snapshots.restore import restore, restore_newest, verify
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.transfer import thin, upload
from carlos.storage.snapshots.tree import survey
from carlos.storage.store import DirectoryStore
from tests.support import data

MAIN = Contents(("app.db",), has_files=True)


class Bench:
    def __init__(self, directory):
        self.directory = directory
        self.root, self.store = directory / "data", directory / "store"
        self.root.mkdir()
        self.store.mkdir()
        self.db = self.root / "app.db"
        self.series = Series(DirectoryStore(self.store), "one")
        self._numbers = count(1)
        self._last = {}

    def save(self, *, live=False, **settings):
        number = next(self._numbers)
        at_rest = None if live else survey(self.root).fingerprint
        order = Order(self.root, Snapshot(1, number, 0, "backup"), self.series, at_rest=at_rest)
        out = self.directory / f"out-{number}"
        snapshot = capture(replace(order, **self._last, **settings), out).snapshot
        self.sent = len(list(out.iterdir())) - 1
        upload(self.series, snapshot, out)
        self._last = {"stored": snapshot, "basis": out / MANIFEST}
        return snapshot

    def restored(self, snapshot):
        target = self.directory / f"restored-{next(self._numbers)}"
        restore(self.series, snapshot, target)
        return target


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def test_a_directory_comes_back_as_it_was(bench):
    data.write(bench.db, "a")
    (bench.root / "media" / "empty").mkdir(parents=True)
    for name in ("media/caf\xe9 \n.txt", os.fsdecode(b"not-utf8-\xff"), "blank", "lone-wal"):
        (bench.root / name).write_bytes(b"" if name == "blank" else os.urandom(100))
    (bench.root / "blank").chmod(0o750)
    os.utime(bench.root / "blank", (1000, 1000))
    restored = bench.restored(bench.save())
    assert data.tree(restored) == data.tree(bench.root)
    blank = (restored / "blank").stat()
    assert (blank.st_mode & 0o777, blank.st_mtime) == (0o750, 1000)


def test_only_what_changed_is_stored_again(bench):
    data.fill(bench.db, 14)
    (bench.root / "upload").write_bytes(os.urandom(1000))
    bench.save()
    assert bench.sent == 5
    (bench.root / "upload").rename(bench.root / "renamed")
    bench.save()
    assert bench.sent == 0
    data.write(bench.db, "a")
    assert data.read(bench.restored(bench.save()) / "app.db") == ["a"]
    assert bench.sent == 2  # the header's and the last


@pytest.mark.parametrize("live", [False, True])
def test_rows_in_a_wal_are_saved_and_the_wal_is_not(bench, live):
    data.write(bench.db, "a")
    data.leave_in_wal(bench.db, "b")
    restored = bench.restored(bench.save(live=live))
    assert list(data.tree(restored)) == ["app.db"]
    assert data.read(restored / "app.db") == ["a", "b"]


def test_a_link_is_kept_as_a_link_and_never_followed(bench, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    data.write(outside / "secret.db", "secret")
    data.leave_in_wal(outside / "secret.db", "more")
    before = data.tree(outside)
    (bench.root / "directory").symlink_to(outside)
    bench.db.symlink_to(outside / "secret.db")
    (bench.root / "app.db-wal").symlink_to(outside / "secret.db-wal")
    os.mkfifo(bench.root / "pipe")
    examine(bench.root, Contents(), app_ran=True)
    export_directory(bench.root, tmp_path / "tar")
    unpack(tmp_path / "tar", tmp_path / "unpacked")
    for copy in (bench.restored(bench.save()), tmp_path / "unpacked"):
        assert [path.is_symlink() for path in copy.iterdir()] == [True] * 3
    assert bench.sent == 0
    assert data.tree(outside) == before


def test_any_damage_to_a_snapshot_is_caught(bench):
    data.write(bench.db, "a")
    (bench.root / "note").write_text("hello")
    snapshot = bench.save()
    stored = [path for path in bench.store.rglob("*") if path.is_file()]
    assert len(stored) == 3
    for path in stored:
        good = path.read_bytes()
        as_number = int.from_bytes(good)
        flipped = [(as_number ^ 1 << bit).to_bytes(len(good)) for bit in range(len(good) * 8)]
        for bad in [*flipped, *(good[:size] for size in range(len(good))), good + b"\0", None]:
            path.unlink() if bad is None else path.write_bytes(bad)
            with pytest.raises(Damaged):
                verify(bench.series, snapshot)
        path.write_bytes(good)
    verify(bench.series, snapshot)


@pytest.mark.parametrize("place", [0, 0.5, 1], ids=["start", "middle", "end"])
@pytest.mark.parametrize("harm", ["zeros", "noise", "cut"])
def test_structural_damage_is_caught_and_never_saved(bench, place, harm):
    data.fill(bench.db, 1)
    offset = int(place * (bench.db.stat().st_size // 4096 - 1)) * 4096
    if harm == "cut":
        os.truncate(bench.db, offset)
    else:
        data.overwrite(bench.db, offset, bytes(4096) if harm == "zeros" else b"\xa5" * 4096)
    with pytest.raises(Damaged):
        examine(bench.root, MAIN, app_ran=True)
    for live in (False, True):
        with pytest.raises(Damaged):
            bench.save(known=MAIN, live=live)
    assert bench.series.stored() == []


def test_a_database_that_needs_its_apps_code_is_judged_by_its_structure(bench):
    with closing(sqlite3.connect(bench.db)) as db:
        db.create_collation("backwards", lambda a, b: (a < b) - (a > b))
        db.create_function("lower", 1, lambda text: text[::-1], deterministic=True)
        db.create_function("own", 1, len, deterministic=True)
        db.executescript(
            """CREATE TABLE t (a, b CHECK (own(b)), c AS (own(a)) NOT NULL);
            CREATE INDEX one ON t (a COLLATE backwards); CREATE INDEX two ON t (lower(a));
            INSERT INTO t VALUES ('ab', 'c'), ('ba', 'd')"""
        )
    assert examine(bench.root, MAIN, app_ran=True).has_database
    bench.save(known=MAIN)
    data.wreck(bench.db)
    with pytest.raises(Damaged):
        examine(bench.root, MAIN, app_ran=True)


def test_a_broken_database_that_a_visitor_uploaded_is_just_a_file(bench):
    data.write(bench.db, "a")
    data.write(bench.root / "upload.db", "b")
    data.wreck(bench.root / "upload.db")
    assert data.tree(bench.restored(bench.save(known=MAIN))) == data.tree(bench.root)


def write_small_files(root, how_many=100, size=1000):
    for number in range(how_many):
        (root / f"small-{number:03}").write_bytes(random.Random(number).randbytes(size + number))


def format_of(bench, snapshot):
    return json.loads((bench.store / bench.series.manifest_key(snapshot)).read_text())["format"]


@pytest.mark.parametrize(
    ("may_pack", "size", "sent", "format"),
    [(True, 1000, 1, 2), (True, 64_000, 2, 2), (False, 1000, 100, 1)],
)
def test_small_files_share_chunks_where_that_is_allowed(bench, may_pack, size, sent, format):
    write_small_files(bench.root, size=size)
    (bench.root / "blank").touch()
    snapshot = bench.save(may_pack=may_pack)
    assert (bench.sent, format_of(bench, snapshot)) == (sent, format)
    assert data.tree(bench.restored(snapshot)) == data.tree(bench.root)


def test_a_shared_chunk_is_not_sent_again_and_outlives_the_snapshot_that_sent_it(bench):
    write_small_files(bench.root)
    first = bench.save(may_pack=True)
    for number in range(25):
        (bench.root / f"small-{number:03}").write_text(f"changed {number}")
        (bench.root / f"small-{number + 30:03}").unlink()
        (bench.root / "small-099").touch()
        last = bench.save(may_pack=True)
        assert bench.sent == 1
    thin(bench.series)
    assert first not in bench.series.stored()
    assert data.tree(bench.restored(last)) == data.tree(bench.root)


def test_a_damaged_shared_chunk_is_caught(bench):
    write_small_files(bench.root)
    snapshot = bench.save(may_pack=True)
    (key,) = bench.series.chunk_keys()
    data.flip_bit(bench.store / key, 50_000)
    with pytest.raises(Damaged):
        bench.restored(snapshot)


def test_rot_in_the_local_copy_of_a_packed_file_is_found(bench):
    write_small_files(bench.root)
    snapshot, manifest = bench.save(may_pack=True), bench.directory / "out-1" / MANIFEST
    assert compare(bench.root, manifest, snapshot) == []
    data.flip_bit(bench.root / "small-050", 500)
    assert compare(bench.root, manifest, snapshot) == [Difference("small-050", silent=True)]


def test_a_newer_format_is_refused_rather_than_passed_over(bench, monkeypatch, tmp_path):
    data.write(bench.db, "a")
    bench.save()
    write_small_files(bench.root)
    with monkeypatch.context() as later:
        later.setattr(manifests, "FORMAT", 3)
        newer = bench.save(may_pack=True)
    assert format_of(bench, newer) == 3
    with pytest.raises(NewerFormat, match="upgrade carlos"):
        restore_newest(bench.series, tmp_path / "target")


def test_thinning_removes_what_nothing_refers_to_and_no_more(bench):
    for number in range(30):
        data.write(bench.db, number)
        bench.save()
    thin(bench.series)
    kept = bench.series.stored()
    assert [snapshot.number for snapshot in kept] == list(range(30, 10, -1))
    assert len(bench.series.chunk_keys()) == 20
    for snapshot in kept:
        verify(bench.series, snapshot)


def archive(path, *members):
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                tar.addfile(member)
            else:
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize(
    "members",
    [
        [("../escaped", b"x")],
        [("OUTSIDE/escaped", b"x")],
        [("link", ".."), ("link/escaped", b"x")],
        [("link", ".."), ("link/escaped", "x")],
        [("link", "../escaped"), ("link", b"x")],
    ],
)
def test_an_archive_cannot_reach_outside(tmp_path, members):
    members = [(name.replace("OUTSIDE", str(tmp_path)), content) for name, content in members]
    with pytest.raises(BadInput):
        unpack(archive(tmp_path / "tar", *members), tmp_path / "root")
    assert not os.path.lexists(tmp_path / "escaped")


@pytest.mark.parametrize("size", [0, 100, 700, 1536, 1800])
def test_an_archive_that_is_cut_short_is_refused(tmp_path, size):
    os.truncate(archive(tmp_path / "tar", ("a", bytes(1024)), ("b", b"x")), size)
    with pytest.raises(BadInput, match="cut short"):
        unpack(tmp_path / "tar", tmp_path / "root")


def test_an_archive_past_its_limit_is_refused(tmp_path):
    with pytest.raises(TooLarge):
        unpack(archive(tmp_path / "tar", ("a", bytes(2000))), tmp_path / "root", 1999)
