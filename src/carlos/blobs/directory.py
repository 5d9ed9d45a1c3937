"""A store in a directory. obstore's own does not fsync."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from carlos.blobs.interface import StoreDown
from carlos.system import files


@dataclass(frozen=True)
class DirectoryStore:
    root: Path

    def __str__(self) -> str:
        return str(self.root)

    def put(self, key: str, content: bytes) -> None:
        with self._reached():
            files.write(self.root / key, content)

    def get(self, key: str) -> bytes | None:
        with self._reached(), suppress(FileNotFoundError):
            return (self.root / key).read_bytes()
        return None

    def keys(self, directory: str) -> list[str]:
        top = self.root / directory
        with self._reached():
            return [
                os.path.relpath(Path(parent, name), top)
                for parent, _, names in os.walk(top, onerror=_unless_missing)
                for name in names
            ]

    def delete(self, keys: Collection[str]) -> None:
        with self._reached():
            for key in keys:
                (self.root / key).unlink(missing_ok=True)
            # The top level stays, as another writer may be about to use it.
            emptied = {parent for key in keys for parent in Path(key).parents[:-2]}
            for directory in sorted(emptied, reverse=True):
                files.remove_if_empty(self.root / directory)

    @contextmanager
    def _reached(self) -> Iterator[None]:
        """A root that has vanished is a store that is down, not one that is empty."""
        try:
            self.root.stat()
            yield
        except OSError as error:
            raise StoreDown(f"cannot use the store {self}: {error.strerror}") from error


def _unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
