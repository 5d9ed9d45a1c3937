"""The catalog's interface, and functions that read and write records through it.

A catalog is a revisioned key-value store. Its four calls are no more than etcd can offer.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from carlos.model.errors import CarlosError
from carlos.model.records import Record

MAX_OPERATIONS = 128
ABSENT = 0  # the revision of a key that does not exist
R = TypeVar("R", bound=Record)


class Entry(NamedTuple):
    key: str
    value: str
    revision: int


class Page(NamedTuple):
    entries: list[Entry]
    more: bool
    revision: int

    def cursor(self, prefix: str) -> str | None:
        return self.entries[-1].key.removeprefix(prefix) if self.more else None


class Change(NamedTuple):
    key: str
    value: str | None  # None: deleted
    revision: int


class ListAgain(Exception):
    """The changes since that revision are no longer known."""


class Catalog(Protocol):
    async def get(self, key: str) -> Entry | None: ...

    async def page(self, prefix: str, *, after: str = "", limit: int = 1000) -> Page:
        """Entries under `prefix` whose key sorts after `after`."""

    async def commit(
        self,
        *,
        conditions: Mapping[str, int] = {},
        puts: Mapping[str, Record] = {},
        deletes: Sequence[str] = (),
    ) -> bool:
        """Apply everything if each key in `conditions` still has that revision, else nothing."""

    async def watch(self, prefix: str, after: int) -> list[Change]:
        """Wait for changes under `prefix` later than revision `after`. May raise ListAgain."""


def writes_of(
    conditions: Mapping[str, int], puts: Mapping[str, Record], deletes: Sequence[str]
) -> dict[str, str | None]:
    """A commit's new values, with None for a deletion."""
    if max(len(conditions), len(puts) + len(deletes)) > MAX_OPERATIONS:
        raise ValueError(f"a commit takes at most {MAX_OPERATIONS} operations")
    return dict.fromkeys(deletes) | {key: record.model_dump_json() for key, record in puts.items()}


@dataclass(frozen=True)
class Stored(Generic[R]):
    key: str
    record: R
    revision: int

    @classmethod
    def of(cls, entry: Entry | Change, shape: type[R]) -> "Stored[R]":
        return cls(entry.key, shape.model_validate_json(entry.value or ""), entry.revision)

    @property
    def unchanged(self) -> dict[str, int]:
        """The condition that nobody has written this key since it was read."""
        return {self.key: self.revision}


async def load(catalog: Catalog, key: str, shape: type[R]) -> Stored[R] | None:
    entry = await catalog.get(key)
    return Stored.of(entry, shape) if entry else None


async def list_all(catalog: Catalog, prefix: str) -> Page:
    """Every entry, with the revision from which a watch misses nothing."""
    first = page = await catalog.page(prefix)
    entries = list(first.entries)
    while page.more:
        page = await catalog.page(prefix, after=entries[-1].key)
        entries += page.entries
    return Page(entries, False, first.revision)


async def entries_below(catalog: Catalog, prefix: str) -> AsyncIterator[Entry]:
    """Yield every entry below a prefix, with only one page in memory at a time."""
    after, more = "", True
    while more:
        entries, more, _ = await catalog.page(prefix, after=after)
        for entry in entries:
            after = entry.key
            yield entry


async def load_all(catalog: Catalog, prefix: str, shape: type[R]) -> list[Stored[R]]:
    return [Stored.of(entry, shape) async for entry in entries_below(catalog, prefix)]


async def commit_all(catalog: Catalog, writes: Mapping[str, Record | None]) -> None:
    """Put, or delete for None, any number of keys in order. Not atomic."""
    items = list(writes.items())
    for start in range(0, len(items), MAX_OPERATIONS):
        batch = items[start : start + MAX_OPERATIONS]
        await catalog.commit(
            puts={key: record for key, record in batch if record is not None},
            deletes=[key for key, record in batch if record is None],
        )


async def delete_all(catalog: Catalog, prefix: str) -> None:
    page = await list_all(catalog, prefix)
    await commit_all(catalog, dict.fromkeys(entry.key for entry in page.entries))


async def until(
    catalog: Catalog, key: str, shape: type[R], holds: Callable[[R | None], bool]
) -> R | None:
    """Wait for a key's record, or its absence, to satisfy `holds`."""
    while True:
        page = await catalog.page(key, limit=1)
        found = [Stored.of(entry, shape).record for entry in page.entries if entry.key == key]
        if holds(record := found[0] if found else None):
            return record
        with suppress(ListAgain):
            await catalog.watch(key, page.revision)


async def follow(catalog: Catalog, prefix: str) -> AsyncIterator[list[Change]]:
    """Yield all entries below a prefix, and then each change.

    If the history of changes is lost, they are found by listing again and comparing.
    """
    known: dict[str, int] = {}
    while True:
        try:
            page = await list_all(catalog, prefix)
        except CarlosError:
            await asyncio.sleep(1)
            continue
        gone = known.keys() - {entry.key for entry in page.entries}
        changes = [Change(*one) for one in page.entries if known.get(one.key) != one.revision]
        changes += (Change(key, None, page.revision) for key in gone)
        revision = page.revision
        with suppress(ListAgain):
            while True:
                for key, value, changed_at in changes:
                    if value is None:
                        known.pop(key, None)
                    else:
                        known[key] = changed_at
                yield changes
                changes = await catalog.watch(prefix, revision)
                revision = changes[-1].revision
