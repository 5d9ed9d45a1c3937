"""Records in and out of any catalog."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from carlos.catalog.interface import MAX_OPERATIONS, Catalog, Change, Entry, ListAgain, Page
from carlos.core.errors import CarlosError
from carlos.core.records import Record

R = TypeVar("R", bound=Record)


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
    """With only a page in memory at a time."""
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
    """All that is there, and then each change. Lost history is made up for by comparing."""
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
