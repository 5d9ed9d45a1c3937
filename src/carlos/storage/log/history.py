"""Restores an instance's data as of any moment, from its snapshots and its log."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from math import inf
from pathlib import Path, PurePosixPath

from carlos.base import files
from carlos.base.layout import DATABASE_NAME
from carlos.base.progress import Stage
from carlos.model.errors import BadInput, Damaged, StoreDown
from carlos.model.snapshots import Contents, Snapshot
from carlos.model.times import format_time
from carlos.storage.log.entries import Change, Key, chains, load_chain
from carlos.storage.snapshots import chunks, databases
from carlos.storage.snapshots.examine import settle
from carlos.storage.snapshots.restore import Restored, restore
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.tree import walk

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
    try:
        listed = chains(series)
    except StoreDown:
        if has_log:
            raise
        listed = []  # a snapshot that waits in the outbox may do
    logs, faults = _chains_until(listed, last)
    snapshots = (one for one in _newest_first(series, expected) if _is_by(series, one, last))
    snapshot = next(snapshots, None)
    while snapshot or logs:
        keys = max(logs, key=lambda keys: keys[-1].order, default=None)
        try:
            if keys and (snapshot is None or is_later(series, keys[-1], snapshot)):
                logs.remove(keys)
                restored = _replay(series, keys, target, sound_in)
            else:
                assert snapshot is not None
                tried, snapshot = snapshot, None
                restored = _restore_snapshot(series, tried, target, sound_in)
            fault = faults[0] if faults else _lost_after(series, listed, restored, last)
            return replace(restored, passed_over=fault)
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


def newest_entry(series: Series) -> Key | None:
    return next((keys[-1] for keys in chains(series)), None)


def is_log_ahead(series: Series, entry: Key | None, newest: Snapshot | None) -> bool:
    """Whether the log has or should have an entry after a snapshot. `entry` is its newest."""
    if entry and (newest is None or is_later(series, entry, newest)):
        return True
    return bool(newest and series.last_entry and series.last_entry > moment_of(series, newest))


def rehearse_log(series: Series, target: Path) -> str | None:
    """Restore through the newest chain, and say what is wrong with it."""
    listed = chains(series)
    fault = _lost_end(series, listed, series.last_entry - 1) if series.last_entry else None
    try:
        for keys in listed[:1]:
            _replay(series, keys, target, ())
    except Damaged as error:
        fault = error.message
    return fault and f"the log does not restore: {fault}"


def _lost_after(
    series: Series, listed: list[list[Key]], restored: Restored, last: float
) -> str | None:
    """Say so if entries are gone that may lie between what was restored and the moment `last`."""
    if restored.moment:
        moment = round(restored.moment * 1000)
    else:
        moment = moment_of(series, restored.snapshot)
    return _lost_end(series, listed, moment) if moment < last else None


def _lost_end(series: Series, listed: list[list[Key]], moment: int) -> str | None:
    """Say so if the entries that come next after a moment were the last of a chain, and are gone.

    The following chain names each chain's end, and the catalog names that of the newest.
    """
    ends = (series.last_entry, *(keys[0].chain.follows for keys in listed))
    end = min((end for end in ends if end > moment), default=0)
    if not end or any(keys[0].chain.began <= end and keys[-1].moment > moment for keys in listed):
        return None
    return f"the log's entries up to {format_time(end / 1000)} are missing"


def _chains_until(listed: list[list[Key]], last: float) -> tuple[list[list[Key]], list[str]]:
    """The chains as they were at a moment, and the gaps that may hide an entry up to it."""
    logs, gaps = list[list[Key]](), list[str]()
    for keys in listed:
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


def is_later(series: Series, key: Key, snapshot: Snapshot) -> bool:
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
        for head, content in load_chain(series, keys):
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
