"""Restores an instance's data as of any moment, from its snapshots and its log."""

import os
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import chain as in_turn
from math import inf
from pathlib import Path, PurePosixPath

from carlos.base import files
from carlos.base.layout import DATABASE_NAME
from carlos.base.progress import Stage
from carlos.model.errors import BadInput, Damaged, StoreDown
from carlos.model.snapshots import Contents, Snapshot
from carlos.model.times import DAY, format_time
from carlos.storage.log.entries import Change, Head, Key, chains, load
from carlos.storage.snapshots import chunks, databases
from carlos.storage.snapshots.examine import settle
from carlos.storage.snapshots.restore import Restored, restore
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.tree import walk

KEPT_FOR = 30 * DAY
BUDGET = 10**9  # bytes for each instance, and as much again as its data
MOST_ENTRIES = 100_000  # a restore lists them all
_FETCHED_AHEAD = 8
_NOTHING = Restored(Snapshot(0, 0, 0, ""), Contents(), {})


class _Broken(Damaged):
    whole = 0  # how many of the chain's entries could be used


def restore_moment(
    series: Series,
    target: Path,
    *,
    until: float = inf,
    expected: Snapshot | None = None,
    sound_in: Collection[str] = (),
    has_log: bool = True,
) -> Restored:
    """Restore the latest whole moment up to `until` in which the databases `sound_in` were sound.

    `expected` is a snapshot that the store should have. The result says if anything later had to
    be passed over. A store that is down leads to nothing older. Raises Damaged.
    """
    last = round(until * 1000, 3)  # or a float's error could leave out that very millisecond
    logs, faults = _chains_until(series, last, has_log=has_log)
    snapshots = (one for one in _newest_first(series, expected) if _is_by(series, one, last))
    snapshot = next(snapshots, None)
    while snapshot or logs:
        keys = max(logs, key=lambda keys: keys[-1].order, default=None)
        try:
            if keys and (snapshot is None or _is_later(series, keys[-1], snapshot)):
                logs.remove(keys)
                restored = _replay(series, keys, target, sound_in)
            else:
                assert snapshot is not None
                tried, snapshot = snapshot, None
                restored = _restore_snapshot(series, tried, target, sound_in)
            return replace(restored, passed_over=next(iter(faults), None))
        except Damaged as error:
            faults.append(error.message)
            files.remove_tree(target)
            if isinstance(error, _Broken) and keys and error.whole:
                logs.append(keys[: error.whole])
            snapshot = snapshot or next(snapshots, None)
    if not faults and until < inf and (first := earliest(series)):
        raise BadInput(f"the history begins at {format_time(first)}", "choose a later time")
    if faults and (series.waiting() or series.stored() or chains(series)):
        raise Damaged(f"no snapshot verifies ({faults[0]})")
    raise Damaged("there is no snapshot")


def earliest(series: Series) -> int | None:
    """The first whole second for which the data can be restored."""
    moments = [keys[0].moment for keys in chains(series)]
    moments += [moment_of(series, one) for one in (*series.stored()[-1:], *series.waiting())]
    return -(-min(moments) // 1000) if moments else None


def moment_of(series: Series, snapshot: Snapshot) -> int:
    """When a snapshot was begun, in Unix milliseconds. Its name has only the second."""
    with suppress(Damaged):
        return series.manifest(snapshot).moment or snapshot.taken_at * 1000
    return snapshot.taken_at * 1000


def newest_entry(series: Series, after: Snapshot | None) -> Key | None:
    """The log's last entry, if that is later than this snapshot."""
    for keys in chains(series)[:1]:
        if after is None or _is_later(series, keys[-1], after):
            return keys[-1]
    return None


def rehearse_log(series: Series, target: Path) -> str | None:
    """Restore through the newest chain, and say what is wrong with it."""
    try:
        for keys in chains(series)[:1]:
            _replay(series, keys, target, ())
    except Damaged as error:
        return f"the log does not restore: {error.message}"
    return None


def thin_log(series: Series, epoch: int, now: float) -> set[int]:
    """Remove the chains that are too old, or beyond the budget. Returns the others' bases."""
    snapshots = {snapshot.number: snapshot for snapshot in reversed(series.listed())}
    spare = BUDGET + (max(snapshots.values()).size if snapshots else 0)
    entries, bases, counted, doomed = 0, set[int](), set[str](), list[Key]()
    for age, keys in enumerate(chains(series)):
        chain = keys[0].chain
        if not doomed:
            entries += len(keys)
            spare -= sum(key.size for key in keys)
            if chain.base not in bases and (base := snapshots.get(chain.base)):
                spare -= _new_bytes(series, base, counted) * bool(age)
        is_old = keys[-1].moment / 1000 < now - KEPT_FOR
        if (
            age
            and chain.epoch <= epoch
            and (doomed or is_old or spare < 0 or entries > MOST_ENTRIES)
        ):
            doomed += keys
        else:
            bases.add(chain.base)
    series.store.delete([key.within(series) for key in doomed])
    return bases


def _new_bytes(series: Series, snapshot: Snapshot, counted: set[str]) -> int:
    """About what a snapshot adds to those counted so far, before compression."""
    try:
        own = {series.chunk_key(snapshot.epoch, name) for name in series.manifest(snapshot).chunks}
    except Damaged:
        return 0
    new = len(own - counted)
    counted |= own
    return min(snapshot.size, new * chunks.SIZE)


def _chains_until(
    series: Series, last: float, *, has_log: bool
) -> tuple[list[list[Key]], list[str]]:
    """The chains as they were at a moment, and the gaps that may hide an entry up to it."""
    try:
        found = chains(series)
    except StoreDown:
        if has_log:
            raise
        return [], []  # a snapshot that waits in the outbox may do
    logs, gaps = list[list[Key]](), list[str]()
    for keys in found:
        early = [key for key in keys if key.moment <= last]
        for following in keys[len(early) :][:1]:
            expected = early[-1].place + 1 if early else 1
            if following.chain.began <= last and following.place != expected:
                gaps.append(f"an entry before {following} is missing")
        logs += [early] if early else []
    return logs, gaps


def _is_by(series: Series, snapshot: Snapshot, last: float) -> bool:
    if (snapshot.taken_at + 1) * 1000 <= last:
        return True
    return snapshot.taken_at * 1000 <= last and moment_of(series, snapshot) <= last


def _newest_first(series: Series, expected: Snapshot | None) -> Iterator[Snapshot]:
    """The store is not asked if the one that waits for it will do."""
    yield from (waiting := series.waiting())
    stored = {*series.stored(), *filter(None, [expected])} - {*waiting}
    yield from sorted(stored, reverse=True)


def _is_later(series: Series, key: Key, snapshot: Snapshot) -> bool:
    second = key.chain.epoch, key.moment // 1000
    if second != (snapshot.epoch, snapshot.taken_at):
        return second > (snapshot.epoch, snapshot.taken_at)
    try:
        return key.moment > series.manifest(snapshot).moment
    except Damaged:
        return False  # so that the attempt to restore it reports the damage


def _restore_snapshot(
    series: Series, snapshot: Snapshot, target: Path, sound_in: Collection[str]
) -> Restored:
    if snapshot.is_damaged and {*sound_in} & {*series.manifest(snapshot).damaged}:
        raise Damaged(f"{snapshot} holds the same damage")
    return restore(series, snapshot, target)


def _replay(series: Series, keys: list[Key], target: Path, sound_in: Collection[str]) -> Restored:
    stage, whole, tree = Stage("replaying the log", len(keys)), 0, None
    try:
        for head, content in _loaded(series, keys):
            if tree is None:
                snapshot = Snapshot.named(head["base"])
                base = restore(series, snapshot, target) if snapshot else _NOTHING
                tree = _Tree(target)
            tree.apply(head["changes"], content)
            whole += 1
            stage.advance(1)
    except Damaged as error:
        broken = _Broken(error.message)
        broken.whole = whole
        raise broken from None
    assert tree is not None
    tree.finish()
    contents = _checked(target, base.contents)
    if unsound := [name for name in sound_in if name not in contents.databases]:
        raise Damaged(f"{unsound[0]} is not sound in the log either")
    return Restored(base.snapshot, contents, head["about"], moment=keys[-1].moment / 1000)


def _loaded(series: Series, keys: list[Key]) -> Iterator[tuple[Head, memoryview]]:
    with ThreadPoolExecutor(_FETCHED_AHEAD) as pool:
        coming = deque(pool.submit(load, series, key) for key in keys[:_FETCHED_AHEAD])
        later = in_turn(keys[_FETCHED_AHEAD:], [None] * _FETCHED_AHEAD)
        for place, (key, ahead) in enumerate(zip(keys, later, strict=False), start=1):
            if key.place != place:
                raise Damaged(f"an entry before {key} is missing")
            if ahead:
                coming.append(pool.submit(load, series, ahead))
            yield coming.popleft().result()


def _checked(root: Path, known: Contents) -> Contents:
    """Recover the databases as SQLite would after a power cut, and check each."""
    has_files, sound, damaged = settle(root).has_files, [], []
    for found in walk(root):
        if found.is_database():
            try:
                sound += [found.path] * databases.check(root / found.path, found.path)
            except Damaged:
                if found.path in (DATABASE_NAME, *known.databases, *known.damaged):
                    damaged.append(found.path)
    return Contents(tuple(sound), has_files, tuple(damaged))


class _Tree:
    """A directory that takes changes. It has no links until the end, so none can be followed."""

    def __init__(self, root: Path) -> None:
        root.mkdir(0o700, exist_ok=True)
        self._root = root
        self._links = {found.path: found.target() for found in walk(root) if found.is_link}
        self._files: dict[str, Change] = {}
        for path in self._links:
            (root / path).unlink()

    def apply(self, changes: list[Change], content: memoryview) -> None:
        for change in changes:
            name = PurePosixPath(change["path"])
            if name.is_absolute() or ".." in name.parts:
                raise Damaged(f"the log names {change['path']!r}, which is outside its directory")
            path, kind = self._root / name, change["kind"]
            self._links.pop(change["path"], None)
            self._files.pop(change["path"], None)
            is_kept = path.is_dir() if kind == "directory" else kind == "file" and path.is_file()
            if not is_kept and path.exists():
                files.remove_tree(path)
            if kind != "removed":
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if kind == "directory":
                path.mkdir(exist_ok=True)
                path.chmod(change["mode"] & 0o777 | 0o700)
            elif kind == "link":
                self._links[change["path"]] = change["target"]
            elif kind == "file":
                content = self._write(path, change, content)

    def finish(self) -> None:
        for name, change in self._files.items():
            if (path := self._root / name).is_file():
                path.chmod(change["mode"] & 0o777 | 0o400)
                os.utime(path, (change["modified"], change["modified"]))
        for name, target in self._links.items():
            (self._root / name).symlink_to(target)
        files.sync_all(self._root)

    def _write(self, path: Path, change: Change, content: memoryview) -> memoryview:
        """Returns the content that belongs to later changes."""
        self._files[change["path"]], size = change, change["size"]
        if path.exists():
            path.chmod(0o600)
        path.touch()
        with path.open("r+b") as file:
            file.truncate(size)
            for index in change["pieces"]:
                length = min(chunks.PIECE, size - file.seek(index * chunks.PIECE))
                file.write(content[:length])
                content = content[length:]
        return content
