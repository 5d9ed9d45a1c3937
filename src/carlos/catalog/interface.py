"""A revisioned key-value store, kept as small as what a replicated one can offer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from carlos.core.records import Record

MAX_OPERATIONS = 128
ABSENT = 0  # the revision of a key that does not exist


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
