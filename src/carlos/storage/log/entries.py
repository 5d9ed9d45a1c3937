"""The names and contents of the log's entries. docs/snapshot-format.md describes them."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, NotRequired, TypedDict

from carlos.base.files import require_known_format
from carlos.model.errors import Damaged
from carlos.model.times import format_time
from carlos.storage.snapshots import chunks
from carlos.storage.snapshots.series import Series

FORMAT = 1
MOST_CONTENT = 32 * 2**20  # a larger change waits for a snapshot
_MOST_BYTES = 4 * MOST_CONTENT  # with the list of files
_FETCHED_AHEAD = 8
_MERGED = "_merged"
_KEY = re.compile(rf"(\d+)_(\d+)_(\d+)_(\d+)({_MERGED})?/(\d+)_(\d+)_(\d+)\.zst")


class Chain(NamedTuple):
    epoch: int
    began: int  # in Unix milliseconds, as every moment here
    base: int  # the number of the snapshot that it builds on, or 0 for an empty directory
    follows: int = 0  # the moment of the entry before the chain, so that the loss of that shows
    is_merged: bool = False  # to one entry a minute

    @property
    def name(self) -> str:
        numbers = f"{self.epoch:06}_{self.began:015}_{self.base:08}_{self.follows}"
        return numbers + _MERGED * self.is_merged


class Key(NamedTuple):
    chain: Chain
    place: int  # from 1, with no gap
    moment: int
    size: int

    def __str__(self) -> str:
        return f"the log's entry of {format_time(self.moment / 1000)}"

    def within(self, series: Series) -> str:
        name = f"{self.place:08}_{self.moment:015}_{self.size}.zst"
        return f"{series.prefix}/log/{self.chain.name}/{name}"

    @property
    def order(self) -> tuple[int, int]:
        return self.chain.epoch, self.moment


class Change(TypedDict):
    path: str
    kind: str  # file, directory, link or removed
    mode: NotRequired[int]
    size: NotRequired[int]
    modified: NotRequired[float]
    target: NotRequired[str]
    pieces: NotRequired[list[int]]  # which of the file's pieces follow, in this order


class Head(TypedDict):
    format: int
    base: str | None  # the name of the chain's snapshot
    about: dict[str, str]
    changes: list[Change]


def put(series: Series, key: Key, head: Head, pieces: list[bytes]) -> int:
    """Store an entry. Its size goes into its key, and is returned."""
    content = chunks.encode(b"".join([json.dumps(head).encode(), b"\n", *pieces]))
    series.store.put(key._replace(size=len(content)).within(series), content)
    return len(content)


def _load(series: Series, key: Key) -> tuple[Head, memoryview]:
    """An entry's head, and its pieces one after the other. Raises Damaged."""
    stored = series.store.get(key.within(series))
    if stored is None or (content := chunks.decompress(stored, _MOST_BYTES)) is None:
        raise Damaged(f"{key} is {'missing' if stored is None else 'damaged'}")
    head: Head = json.loads(content[: (end := content.index(b"\n"))])
    require_known_format(key, head["format"], FORMAT)
    return head, memoryview(content)[end + 1 :]


def load_chain(series: Series, keys: list[Key]) -> Iterator[tuple[Head, memoryview]]:
    """Each entry of a chain in turn. Raises Damaged at the first that is damaged or missing."""
    with ThreadPoolExecutor(_FETCHED_AHEAD) as pool:
        coming = deque(pool.submit(_load, series, key) for key in keys[:_FETCHED_AHEAD])
        for index, key in enumerate(keys):
            if key.place != index + 1:
                raise Damaged(f"an entry before {key} is missing")
            if index + _FETCHED_AHEAD < len(keys):
                coming.append(pool.submit(_load, series, keys[index + _FETCHED_AHEAD]))
            yield coming.popleft().result()


def chains(series: Series) -> list[list[Key]]:
    """Each chain's entries in order, newest chain first, without a lost box's late entries."""
    cutoffs = dict(series.log_cutoffs)
    found: defaultdict[Chain, list[Key]] = defaultdict(list)
    for match in filter(None, map(_KEY.fullmatch, series.store.keys(f"{series.prefix}/log"))):
        epoch, began, base, follows, place, moment, size = map(
            int, match.group(1, 2, 3, 4, 6, 7, 8)
        )
        chain = Chain(epoch, began, base, follows, is_merged=bool(match[5]))
        if moment <= cutoffs.get(epoch, moment):
            found[chain].append(Key(chain, place, moment, size))
    return sorted(map(sorted, found.values()), key=lambda keys: keys[-1].order, reverse=True)
