"""A store in a directory. obstore's own does not fsync."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from carlos.blobs.interface import MARKER
from carlos.core.errors import StoreDown
from carlos.system import files


@dataclass(frozen=True)
class DirectoryStore:
    root: Path
    may_be_unmounted: bool = False  # then without its marker it is down, not empty

    def __str__(self) -> str:
        return str(self.root)

    def put(self, key: str, content: bytes) -> None:
        with self._reached(by_marker=key != MARKER):
            files.write(self.root / key, content)

    def get(self, key: str) -> bytes | None:
        with self._reached(), suppress(FileNotFoundError):
            return (self.root / key).read_bytes()
        with self._reached(by_marker=key != MARKER):
            return None

    def keys(self, directory: str) -> list[str]:
        top = self.root / directory
        with self._reached():
            found = [
                os.path.relpath(Path(parent, name), top)
                for parent, _, names in os.walk(top, onerror=_unless_missing)
                for name in names
            ]
        with self._reached(by_marker=not found):
            return found

    def delete(self, keys: Collection[str]) -> None:
        with self._reached(by_marker=True):
            for key in keys:
                (self.root / key).unlink(missing_ok=True)
            # The top level stays, as another writer may be about to use it.
            emptied = {parent for key in keys for parent in Path(key).parents[:-2]}
            for directory in sorted(emptied, reverse=True):
                files.remove_if_empty(self.root / directory)

    @contextmanager
    def _reached(self, *, by_marker: bool = False) -> Iterator[None]:
        """A root that has vanished is a store that is down, not one that is empty."""
        try:
            self.root.stat()
            if by_marker and self.may_be_unmounted and not (self.root / MARKER).exists():
                raise StoreDown(f"the store {self} has lost its {MARKER}", "is it mounted?")
            yield
        except OSError as error:
            raise StoreDown(f"cannot use the store {self}: {error.strerror}") from error


def _unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
