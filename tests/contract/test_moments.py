"""A time leads to the last whole moment before it, through real snapshots and log entries."""

import shutil
from itertools import count

import pytest

from carlos.model.errors import BadInput, Damaged
from carlos.model.snapshots import Snapshot
from carlos.model.times import format_time, parse_time
from carlos.storage.log import entries
from carlos.storage.log.changes import Changes, table_of
from carlos.storage.log.history import restore_moment
from carlos.storage.snapshots.capture import Order, capture
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.transfer import upload
from carlos.storage.store import MARKER, DirectoryStore
from tests.support import data

START = int(parse_time("2030-01-07T00:00:00Z")) * 1000


class Past:
    """A directory that is saved by hand. Times are milliseconds after START."""

    def __init__(self, directory):
        self._places = (directory / str(number) for number in count())
        (root := directory / "data").mkdir()
        (store := directory / "store").mkdir()
        (store / MARKER).write_text("{}")
        self.root, self.store, self.series = root, store, Series(DirectoryStore(store), "one")
        self._numbers, self._base, self._chain = count(1), None, None

    def snapshot(self, at, text, epoch=1):
        (self.root / "note").write_text(text)
        unnamed = Snapshot(epoch, next(self._numbers), (START + at) // 1000, "backup")
        order = Order(self.root, unnamed, self.series, moment=START + at)
        self._base, self._chain = capture(order, out := next(self._places)).snapshot, None
        upload(self.series, self._base, out)

    def entry(self, at, text):
        """Returns its file in the store."""
        (self.root / "note").write_text(text)
        if self._chain is None:
            self._chain = entries.Chain(self._base.epoch, START + at, self._base.number)
            self._table, self._entries = table_of(self.series.manifest(self._base)), count(1)
        (changes := Changes(self.root, self._table)).read_all(["note"], lambda *_: None)
        listed, pieces = changes.listed()
        head = entries.Head(format=1, base=self._base.name, about={}, changes=listed)
        key = entries.Key(self._chain, next(self._entries), START + at, 0)
        size = entries.put(self.series, key, head, pieces)
        changes.apply_to_table()
        return self.store / key._replace(size=size).within(self.series)

    def restore(self, at):
        until = parse_time(format_time((START + at) / 1000, milliseconds=True))
        return restore_moment(self.series, target := next(self._places), until=until), target

    def note_at(self, at):
        restored, target = self.restore(at)
        return (target / "note").read_text(), restored.passed_over


@pytest.fixture
def past(tmp_path):
    return Past(tmp_path)


def test_each_millisecond_has_what_was_saved_last_before_it(past):
    saves = {1100: "snapshot", 1203: "entry", 1307: "snapshot", 1411: "entry", 1999: "entry"}
    saves |= {2000: "snapshot", 2001: "entry", 5003: "entry"}
    for at, kind in saves.items():
        getattr(past, kind)(at, str(at))
    past.snapshot(7500, "7500", epoch=2)
    past.entry(7600, "7600")
    times = [*saves, 7500, 7600]
    for at, following in zip(times, [*times[1:], 10**9], strict=True):
        assert past.note_at(at) == past.note_at(following - 1) == (str(at), None)


def test_the_earliest_time_that_a_refusal_names_can_be_restored(past):
    past.snapshot(1500, "first")
    for at in (0, 1499):
        with pytest.raises(BadInput, match="begins at 2030-01-07T00:00:02Z"):
            past.restore(at)
    assert past.note_at(2000) == ("first", None)


def test_a_damaged_first_manifest_does_not_hide_when_the_history_begins(past):
    past.snapshot(1000, "first")
    next(past.store.glob("one/snapshots/*")).write_text("rot")
    with pytest.raises(BadInput, match="begins at 2030-01-07T00:00:01Z"):
        past.restore(0)
    with pytest.raises(Damaged, match="manifest of snapshot 1"):
        past.restore(1500)


@pytest.mark.parametrize("harm", ["missing", "damaged"])
@pytest.mark.parametrize(("lost", "left"), [(0, "base"), (1, "2000")])
def test_a_lost_entry_gives_the_moment_before_it_and_says_so(past, harm, lost, left):
    past.snapshot(1000, "base")
    path = [past.entry(at, str(at)) for at in (2000, 3000, 4000)][lost]
    path.unlink() if harm == "missing" else data.flip_bit(path, 20)
    for at in (3500, 4500):
        text, passed_over = past.note_at(at)
        assert (text, harm in (passed_over or "")) == (left, True)
    assert past.note_at(1500) == ("base", None)


def test_paths_that_change_their_kind_and_size_come_back_as_they_were(past):
    root, trees = past.root, {}
    (root / "a").mkdir()
    (root / "a" / "inner").write_text("x")
    (root / "b").write_bytes(bytes(range(256)) * 1000)
    (root / "c").symlink_to("a")
    past.snapshot(1000, "base")

    def save(at):
        past.entry(at, str(at))
        trees[at] = data.tree(root)

    shutil.rmtree(root / "a")
    (root / "a").symlink_to("b")
    (root / "b").write_bytes(b"short")
    (root / "c").unlink()
    (root / "c").mkdir()
    (root / "c" / "inner").touch()
    save(2000)
    (root / "a").unlink()
    (root / "b").rename(root / "a")
    data.overwrite(root / "a", 200_000, b"far")
    shutil.rmtree(root / "c")
    (root / "c").write_text("a file")
    save(3000)
    assert {at: data.tree(past.restore(at)[1]) for at in trees} == trees
