"""The log of writes, against real files, inotify and a directory store."""

import asyncio
import os
import random
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import replace
from itertools import count
from math import inf
from pathlib import Path
from types import SimpleNamespace

import pytest

from carlos.base.file_events import FileEvents
from carlos.engine import write_log
from carlos.model.errors import BadInput, StoreDown, TooLarge
from carlos.model.fleet import taken_over
from carlos.model.instance.machine import step
from carlos.model.instance.messages import Append, Done, Now, Search
from carlos.model.instance.state import InstanceState, Settings
from carlos.model.records import DataStatus, LastGood
from carlos.model.snapshots import Snapshot
from carlos.model.times import DAY, format_time
from carlos.storage.local import Label
from carlos.storage.log import entries, history, thinning
from carlos.storage.saving import search_store, thin_store
from carlos.storage.snapshots.capture import Order, capture
from carlos.storage.snapshots.chunks import PIECE
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.transfer import upload
from carlos.storage.store import DirectoryStore
from tests.support import data
from tests.support.world import MIDNIGHT, directory_in_memory


class Logged:
    """A directory and its log. Each append or snapshot is a second after the last."""

    def __init__(self, directory):
        self.directory, self.root, self.store = directory, directory / "data", directory / "store"
        self.root.mkdir()
        self.store.mkdir()
        self.series = Series(DirectoryStore(self.store), "one")
        self.paths = SimpleNamespace(data=self.root, basis=directory / "basis")
        self.status, self.now, self.base, self.reports = DataStatus(), int(MIDNIGHT), None, 0
        self.record = SimpleNamespace(host="app.localhost", hibernate=True)
        self._numbers, self._restores, self.last_entry = count(1), count(), 0
        self.while_a_chain_begins, self.writers = lambda: None, []
        self.events, self._runner = FileEvents(), asyncio.Runner()
        self._log = self._runner.run(self._start())

    async def _start(self):
        return write_log.WriteLog(self, self.events, lambda: self.writers, self._count_report)

    def _count_report(self):
        self.reports += 1

    async def label(self):
        self.while_a_chain_begins()
        return Label()

    def close(self):
        self._log.stop()
        self._runner.close()
        self.events.close()

    def append(self, *, begins_chain=False):
        self.now += 1
        work = Append(0, self.now * 1000, self.base, begins_chain, False, 0, self.last_entry)
        appended = self._runner.run(self._log.append(self, work, None))
        self.last_entry = work.moment if appended.has_entry else self.last_entry
        return appended

    def write(self, *values, **how):
        for value in values:
            (self.root / "value").write_text(str(value))
            self.append(**how)

    def snapshot(self):
        self.now += 1
        unnamed = Snapshot(self.status.epoch, next(self._numbers), self.now, "online")
        order = Order(self.root, unnamed, self.series, may_pack=True, moment=self.now * 1000)
        self.base = capture(order, out := self.directory / f"out-{unnamed.number}").snapshot
        upload(self.series, self.base, out)
        return self.base

    def restored(self, until=inf):
        target = self.directory / f"restored-{next(self._restores)}"
        return target, history.restore_moment(self.series, target, until=until)

    def value(self, until=inf):
        return (self.restored(until)[0] / "value").read_text()

    @property
    def stored_entries(self):
        return sorted(self.store.glob("one/log/*/*"))


@pytest.fixture
def log():
    with directory_in_memory() as directory, closing(Logged(Path(directory))) as logged:
        yield logged


def state_of(root):
    modes = {str(path.relative_to(root)): path.lstat().st_mode for path in root.rglob("*")}
    return data.tree(root), modes


def remove(path):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def change_at_random(root, rng):
    """There are few names, so each is in turn a file, a directory and a link."""
    present = sorted(root.rglob("*"))
    plain = [path for path in present if not path.is_symlink()]
    files = [path for path in plain if path.is_file()]
    place = rng.choice([root, *(p for p in plain if p.is_dir())]) / rng.choice(["a", "a.b", "c"])
    size = rng.choice([0, 1, 900, PIECE - 1, PIECE, PIECE + 1, 3 * PIECE, 17 * PIECE + 5])
    match rng.choice(
        ["file", "file", "directory", "link", "rename", "edit", "cut", "mode", "remove"]
    ):
        case "file":
            remove(place)
            place.write_bytes(rng.randbytes(size))
        case "directory":
            remove(place)
            place.mkdir()
        case "link":
            remove(place)
            place.symlink_to(rng.choice(["a", "c", "nowhere"]))
        case "rename" if present:
            source = rng.choice(present)
            if not (source.is_relative_to(place) or place.is_relative_to(source)):
                remove(place)
                source.rename(place)
        case "edit" if files:
            data.overwrite(rng.choice(files), size, rng.randbytes(rng.choice([1, PIECE])))
        case "cut" if files:
            os.truncate(rng.choice(files), size)
        case "mode" if plain:
            rng.choice(plain).chmod(rng.choice([0o700, 0o750, 0o755]))
        case "remove" if present:
            remove(rng.choice(present))


@pytest.mark.parametrize("seed", range(8))
def test_each_moment_of_random_changes_comes_back(log, seed):
    rng, moments = random.Random(seed), {}
    log.write("first")
    for turn in range(30):
        for _ in range(rng.randint(1, 5)):
            change_at_random(log.root, rng)
        log.append(begins_chain=rng.random() < 0.1)
        moments[log.now] = state_of(log.root)
        if turn % 12 == 5:
            log.snapshot()
    for moment, expected in moments.items():
        target, restored = log.restored(moment)
        assert (state_of(target) == expected, restored.passed_over) == (True, None), moment
        shutil.rmtree(target)


def test_an_entry_holds_only_the_pieces_that_changed(log):
    (log.root / "large").write_bytes(random.Random(1).randbytes(40 * PIECE))
    log.snapshot()
    assert not log.append().has_entry
    data.overwrite(log.root / "large", 20 * PIECE, b"changed")
    log.append()
    (entry,) = log.stored_entries
    assert PIECE < entry.stat().st_size < PIECE + 1000


def test_a_reader_of_a_wal_database_is_no_writer(log):
    data.write(log.root / "app.db", "a", wal=True)
    log.append()
    before = log.reports
    with closing(sqlite3.connect(log.root / "app.db")) as db:
        assert db.execute("SELECT * FROM notes").fetchall() == [("a",)]
    log.events.read()
    assert (log.reports, log.append().has_entry) == (before, False)


def test_a_write_after_an_append_has_begun_is_reported(log):
    """A snapshot that begins meanwhile counts as later than the entry, and may lack that write."""

    def write_late():
        before = log.reports
        (log.root / "value").write_text("late")
        log.events.read()
        assert log.reports == before + 1

    log.write("first")
    (log.root / "value").write_text("second")
    log.events.read()
    log.while_a_chain_begins = write_late
    log.append(begins_chain=True)
    assert log.value() == "late"


def test_a_new_chain_supersedes_the_last_even_if_the_files_are_back_to_its_base(log, monkeypatch):
    log.write("kept")
    log.snapshot()
    base, log.base = log.base, None  # it is still on its way to the store
    log.write("undone")
    log.base = base
    monkeypatch.setattr(write_log, "_LONG_CHAIN", 2)
    log.write("kept")
    assert (len(entries.chains(log.series)), log.value()) == (2, "kept")


def test_a_change_that_is_too_large_waits_for_a_snapshot(log):
    log.write("before")
    (log.root / "large").write_bytes(bytes(entries.MOST_CONTENT + 1))
    with pytest.raises(TooLarge):
        log.write("with it")
    assert log.value() == "before"
    log.snapshot()
    log.write("after")
    assert data.tree(log.restored()[0]) == data.tree(log.root)
    (log.root / "large").write_bytes(b"x" * (entries.MOST_CONTENT + 1))  # of the same size
    with pytest.raises(TooLarge):
        log.write("with the change")


def test_a_time_before_the_history_is_refused_with_the_earliest(log):
    log.write("first")
    with pytest.raises(BadInput, match=format_time(log.now)):
        log.restored(log.now - 1)


HARMS = {
    "flipped": lambda path: data.flip_bit(path, 20),
    "cut short": lambda path: os.truncate(path, 30),
    "emptied": lambda path: os.truncate(path, 0),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("place", [1, 2, 11])
def test_a_bad_entry_gives_the_moment_before_it_and_says_so(log, harm, place):
    log.write(0)
    log.stored_entries[0].unlink()
    began = log.snapshot().taken_at
    log.write(1, begins_chain=True)
    log.write(*range(2, 13))
    HARMS[harm](log.stored_entries[place - 1])
    target, restored = log.restored()
    assert (target / "value").read_text() == str(place - 1)
    assert (restored.moment or restored.snapshot.taken_at) == began + place - 1
    assert ("missing" if harm == "missing" else "damaged") in restored.passed_over
    assert "does not restore" in history.rehearse_log(log.series, log.directory / "drill")


@pytest.mark.parametrize("left", [0, 1, 2])
def test_the_lost_end_of_the_log_is_reported(log, left):
    (log.root / "value").write_text("0")
    log.snapshot()
    log.write(1, 2, 3)
    log.series = replace(log.series, last_entry=log.last_entry)
    assert log.restored()[1].passed_over is None
    for entry in log.stored_entries[left:]:
        entry.unlink()
    target, restored = log.restored()
    assert (target / "value").read_text() == str(left)
    assert restored.passed_over == f"the log's entries up to {format_time(log.now)} are missing"
    assert "are missing" in history.rehearse_log(log.series, log.directory / "drill")
    assert history.is_log_ahead(log.series, history.newest_entry(log.series), log.base)


@pytest.mark.parametrize("left", [0, 1])
def test_the_lost_end_of_an_earlier_chain_is_reported_for_the_times_that_needed_it(log, left):
    (log.root / "value").write_text("0")
    began = log.snapshot().taken_at
    log.write(1, 2, 3)
    for entry in log.stored_entries[left:]:
        entry.unlink()
    log.snapshot()
    log.write(4, begins_chain=True)
    warned = [at for at in range(6) if log.restored(began + at)[1].passed_over]
    assert warned == [*range(left + 1, 4)]
    assert log.value(began + 3) == str(left)


def test_what_a_lost_box_appends_after_the_cutoff_is_not_used(log):
    log.write("in time")
    status = taken_over(log.status, log.now, "lost")
    state = InstanceState(Settings(30, True, True, True), log.record, status, LastGood(), 0)
    state, _ = step(state, Done(Search(), search_store(log.series, status)), Now(0, log.now))
    log.series = log.series.with_status(state.status)
    log.write("late")
    log.write("later", begins_chain=True)
    assert (log.value(), log.restored()[1].passed_over) == ("in time", None)
    log.status = state.status
    log.write("the next owner's", begins_chain=True)
    assert log.value() == "the next owner's"


def test_a_write_through_a_hard_link_reaches_both_names(log):
    (log.root / "inner").mkdir()
    log.write("first")
    (other := log.root / "inner" / "other").hardlink_to(log.root / "value")
    log.append()
    other.write_text("second")
    log.append()
    assert log.value() == "second"


def test_a_chain_whose_base_is_lost_gives_way_to_the_one_before(log):
    log.write("older")
    lost = log.snapshot()
    log.write("newer", begins_chain=True)
    (log.store / log.series.manifest_key(lost)).unlink()
    target, restored = log.restored()
    assert ((target / "value").read_text(), "missing" in restored.passed_over) == ("older", True)


def minutes_of_changes(log, seed):
    """One chain of four minutes, and a newer one. Returns the files at each of its entries."""
    rng, moments = random.Random(seed), {}
    for _ in range(40):
        log.now += 5
        for _ in range(rng.randint(1, 5)):
            change_at_random(log.root, rng)
        log.write(log.now)
        moments[log.now] = state_of(log.root)
    log.snapshot()
    log.write("newest", begins_chain=True)
    return moments


def assert_each_minute_comes_back(log, moments):
    for moment in {at // 60: at for at in moments}.values():
        target, restored = log.restored(moment + 1)
        assert (state_of(target) == moments[moment], restored.passed_over) == (True, None)


@pytest.mark.parametrize("seed", range(8))
def test_after_a_day_the_last_moment_of_each_minute_is_kept(log, seed):
    moments = minutes_of_changes(log, seed)
    thin_store(log.series, log.status, max(moments) + DAY)
    assert len(log.stored_entries) == 41
    thin_store(log.series, log.status, max(moments) + DAY + 1)
    assert len(log.stored_entries) == len({at // 60 for at in moments}) + 1
    assert_each_minute_comes_back(log, moments)


def test_a_log_beyond_its_budget_is_merged_before_it_is_removed(log, monkeypatch):
    moments = minutes_of_changes(log, 0)
    monkeypatch.setattr(thinning, "MOST_ENTRIES", 20)
    thin_store(log.series, log.status, log.now)
    assert len(log.stored_entries) < 20
    assert_each_minute_comes_back(log, moments)


@pytest.mark.parametrize("fails_at", ["put", "delete"])
def test_an_interrupted_merge_loses_nothing_and_is_finished_later(log, monkeypatch, fails_at):
    moments, real = minutes_of_changes(log, 0), getattr(DirectoryStore, fails_at)

    def do_a_part(store, keys, *content):
        real(store, keys if content else keys[-7:], *content)
        raise StoreDown("it is down")

    with monkeypatch.context() as patch:
        patch.setattr(DirectoryStore, fails_at, do_a_part)
        with pytest.raises(StoreDown):
            thin_store(log.series, log.status, log.now + 2 * DAY)
    assert_each_minute_comes_back(log, moments)
    thin_store(log.series, log.status, log.now + 2 * DAY)
    assert len(log.stored_entries) == len({at // 60 for at in moments}) + 1
    assert_each_minute_comes_back(log, moments)


def test_a_merge_hides_no_gap(log):
    moments = minutes_of_changes(log, 0)
    log.stored_entries[20].unlink()
    thin_store(log.series, log.status, log.now + 2 * DAY)
    target, restored = log.restored(max(moments))
    assert (state_of(target) == [*moments.values()][19], "missing" in restored.passed_over) == (
        True,
        True,
    )


def chain_each(log, how_many, apart):
    """Each chain has a base of its own and one entry. Returns the entries' times."""
    times = []
    for number in range(how_many):
        log.now += apart
        (log.root / f"base-{number}").write_text(f"base {number}")
        log.snapshot()
        (log.root / "noise").write_bytes(random.Random(number).randbytes(100_000))
        log.write(number, begins_chain=True)
        (log.root / "noise").unlink()
        times.append(log.now)
    return times


def assert_thinning_keeps(log, times, how_many):
    thin_store(log.series, log.status, log.now)
    assert len(log.stored_entries) == how_many
    for number, moment in list(enumerate(times))[-how_many:]:
        assert log.value(moment) == str(number)


def test_thinning_keeps_thirty_days_of_chains_with_their_bases(log):
    assert_thinning_keeps(log, chain_each(log, 50, int(DAY * 0.7)), 43)


def test_thinning_keeps_the_chains_that_fit_the_budget_with_their_bases(log, monkeypatch):
    monkeypatch.setattr(thinning, "BUDGET", 1_550_000)
    assert_thinning_keeps(log, chain_each(log, 20, 0), 15)
    assert len(log.series.stored()) < 20


def test_thinning_always_keeps_the_newest_chain(log, monkeypatch):
    monkeypatch.setattr(thinning, "BUDGET", 0)
    times = chain_each(log, 3, 0)
    log.now += 100 * DAY
    assert_thinning_keeps(log, times, 1)


def test_an_app_that_is_frozen_during_a_pause_stays_so(log, monkeypatch):
    reads, read = count(), write_log.Changes.read

    def read_while_it_writes(*arguments):
        read(*arguments)
        if next(reads) == 0:
            (log.root / "value").write_text("later")
        else:
            log.writers = []  # as the launcher has it from a freeze on

    log.write("first")
    monkeypatch.setattr(write_log.Changes, "read", read_while_it_writes)
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as app:
        log.writers = [app.pid]
        log.write("second")
        change = os.waitid(os.P_PID, app.pid, os.WSTOPPED | os.WCONTINUED)
        app.kill()
    assert (change.si_status, log.value()) == (signal.SIGSTOP, "later")


def test_a_read_of_events_ends_though_each_brings_another(tmp_path):
    heard, directory = [], os.open(tmp_path, os.O_PATH)

    def hear(name, _):
        heard.append(name)
        if len(heard) < 100:
            (tmp_path / str(len(heard))).mkdir()

    with closing(FileEvents()) as events:
        events.watch(directory, hear)
        os.close(directory)
        (tmp_path / "first").mkdir()
        events.read()
        assert heard == ["first"]
        events.read()
    assert heard == ["first", "1"]
