"""What the box needs from a store."""

from collections.abc import Collection
from typing import Protocol

from carlos.core.errors import Unavailable

MARKER = "store.json"


class StoreDown(Unavailable):
    code = "store_down"


class StoreRefused(StoreDown):
    """Waiting will not help: the keys or the bucket are wrong."""


class Store(Protocol):
    """Can be pickled, prints as its address, and raises StoreDown."""

    def put(self, key: str, content: bytes) -> None:
        """Whole or not at all, and durable on return."""

    def get(self, key: str) -> bytes | None: ...

    def keys(self, directory: str) -> list[str]:
        """Of everything below `directory`, relative to it."""

    def delete(self, keys: Collection[str]) -> None: ...
