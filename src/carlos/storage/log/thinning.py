"""Keeps an instance's log within its budget: merges the older chains, and removes the oldest."""

from collections.abc import Iterator
from contextlib import suppress

from carlos.model.errors import Damaged
from carlos.model.snapshots import Snapshot
from carlos.model.times import DAY, MINUTE
from carlos.storage.log import entries
from carlos.storage.log.entries import Change, Head, Key, chains
from carlos.storage.snapshots import chunks
from carlos.storage.snapshots.series import Series

UNMERGED_FOR = DAY
KEPT_FOR = 30 * DAY
BUDGET = 10**9  # bytes for each instance, and as much again as its data
MOST_ENTRIES = 200_000  # a restore lists them all


def thin_log(series: Series, epoch: int, now: float) -> set[int]:
    """Thin the chains up to this epoch, but never the newest. Returns the bases that are needed."""
    snapshots = {snapshot.number: snapshot for snapshot in reversed(series.listed())}
    budget = BUDGET + (max(snapshots.values()).size if snapshots else 0)
    _merge_older(series, epoch, now, budget)
    size, count, bases, counted, doomed = 0, 0, set[int](), set[str](), list[Key]()
    for age, keys in enumerate(chains(series)):
        chain = keys[0].chain
        if not doomed:
            size, count = size + sum(key.size for key in keys), count + len(keys)
            if chain.base not in bases and (base := snapshots.get(chain.base)):
                size += _new_bytes(series, base, counted) * bool(age)
        is_over = size > budget or count > MOST_ENTRIES or keys[-1].moment / 1000 < now - KEPT_FOR
        if age and chain.epoch <= epoch and (doomed or is_over):
            doomed += keys
        else:
            bases.add(chain.base)
    series.store.delete([key.within(series) for key in doomed])
    return bases


def _merge_older(series: Series, epoch: int, now: float, budget: int) -> None:
    """Merge the chains that are a day old, or lie beyond the first half of the budget.

    A chain is removed only once its merged form is whole, so this can be interrupted.
    """
    found, size, count = chains(series), 0, 0
    ends = {keys[0].chain: keys[-1].moment for keys in found}
    for age, keys in enumerate(found):
        chain, end = keys[0].chain, keys[-1].moment
        size, count = size + sum(key.size for key in keys), count + len(keys)
        is_due = end / 1000 < now - UNMERGED_FOR or size > budget / 2 or count > MOST_ENTRIES / 2
        if not (age and is_due) or chain.is_merged or chain.epoch > epoch:
            continue
        merged = chain._replace(is_merged=True)
        with suppress(Damaged):  # it stays as it is, and a restore reports it
            if ends.get(merged, 0) < end:
                if len({_minute(key) for key in keys}) == len(keys):
                    continue
                for place, (moment, head, pieces) in enumerate(_by_minute(series, keys), 1):
                    entries.put(series, Key(merged, place, moment, 0), head, pieces)
            series.store.delete([key.within(series) for key in keys])


def _by_minute(series: Series, keys: list[Key]) -> Iterator[tuple[int, Head, list[bytes]]]:
    """The last moment of each minute, with all that has changed since the one before."""
    changes: dict[str, Change] = {}
    pieces: dict[str, dict[int, bytes]] = {}  # by path, and by their number in the file
    size, loaded = 0, entries.load_chain(series, keys)
    for key, following, (head, content) in zip(keys, [*keys[1:], None], loaded, strict=True):
        at = 0
        for change in head["changes"]:
            path, length = change["path"], change.get("size", 0)
            own = {n: old for n, old in pieces.get(path, {}).items() if n * chunks.PIECE < length}
            for number in change.get("pieces", []):
                end = at + min(chunks.PIECE, length - number * chunks.PIECE)
                size += (end - at) * (number not in own)
                own[number], at = bytes(content[at:end]), end
            changes[path], pieces[path] = change | {"pieces": list(own)}, own
        if not following or _minute(following) != _minute(key) or size > entries.MOST_CONTENT:
            paths = sorted(changes)
            head["changes"] = [changes[path] for path in paths]
            yield key.moment, head, [piece for path in paths for piece in pieces[path].values()]
            changes, pieces, size = {}, {}, 0


def _minute(key: Key) -> float:
    return key.moment / 1000 // MINUTE


def _new_bytes(series: Series, snapshot: Snapshot, counted: set[str]) -> int:
    """About what a snapshot adds to those counted so far, before compression."""
    try:
        own = {series.chunk_key(snapshot.epoch, name) for name in series.manifest(snapshot).chunks}
    except Damaged:
        return 0
    new = len(own - counted)
    counted |= own
    return min(snapshot.size, new * chunks.SIZE)
