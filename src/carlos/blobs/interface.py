"""What the box needs from a store."""

from collections.abc import Collection
from typing import Protocol

MARKER = "store.json"


class Store(Protocol):
    """Can be pickled, prints as its address, and raises StoreDown."""

    def put(self, key: str, content: bytes) -> None:
        """Whole or not at all, and durable on return."""

    def get(self, key: str) -> bytes | None: ...

    def keys(self, directory: str) -> list[str]:
        """Of everything below `directory`, relative to it."""

    def delete(self, keys: Collection[str]) -> None: ...
