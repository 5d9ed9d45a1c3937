"""The snapshots of one thing: below a prefix of the store, or still in a local outbox."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from carlos.model.errors import Damaged
from carlos.model.records import DataStatus
from carlos.model.snapshots import Snapshot
from carlos.storage.snapshots import chunks
from carlos.storage.snapshots.manifest import MANIFEST, Manifest
from carlos.storage.store import Store


@dataclass(frozen=True)
class Series:
    store: Store
    prefix: str
    outbox: Path | None = None
    # These are as in DataStatus.
    cutoffs: Sequence[tuple[int, int]] = ()
    log_cutoffs: Sequence[tuple[int, int]] = ()
    last_entry: int = 0

    @classmethod
    def of_instance(cls, store: Store, instance_id: str, outbox: Path | None = None) -> "Series":
        return cls(store, f"instances/{instance_id}", outbox)

    def with_status(self, status: DataStatus) -> "Series":
        return replace(
            self,
            cutoffs=status.cutoffs,
            log_cutoffs=status.log_cutoffs,
            last_entry=status.last_entry,
        )

    def manifest_key(self, snapshot: Snapshot) -> str:
        return f"{self.prefix}/snapshots/{snapshot.name}"

    def chunk_key(self, epoch: int, name: str) -> str:
        return f"{self.prefix}/chunks/{epoch:06}/{name}.zst"

    def chunk_keys(self) -> set[str]:
        top = f"{self.prefix}/chunks"
        return {f"{top}/{key}" for key in self.store.keys(top)}

    def stored(self) -> list[Snapshot]:
        """Newest first, without those that a lost box uploaded late."""
        return [
            snapshot
            for snapshot in self.listed()
            if not any(snapshot.epoch <= e and snapshot.number > last for e, last in self.cutoffs)
        ]

    def listed(self) -> list[Snapshot]:
        return _parsed(self.store.keys(f"{self.prefix}/snapshots"))

    def waiting(self) -> list[Snapshot]:
        """Newest first."""
        return _parsed(os.listdir(self.outbox)) if self.outbox and self.outbox.exists() else []  # noqa: PTH208

    def manifest(self, snapshot: Snapshot) -> Manifest:
        return Manifest.decode(snapshot, self.encoded_manifest(snapshot))

    def encoded_manifest(self, snapshot: Snapshot) -> bytes | None:
        return self._local(snapshot, MANIFEST) or self.store.get(self.manifest_key(snapshot))

    def chunk(self, snapshot: Snapshot, name: str) -> bytes:
        stored = self._local(snapshot, name) or self.store.get(self.chunk_key(snapshot.epoch, name))
        if stored is None or (content := chunks.decode(name, stored)) is None:
            fault = "missing" if stored is None else "damaged"
            raise Damaged(f"chunk {name[:12]} of {snapshot} is {fault}")
        return content

    def erase(self) -> None:
        """Manifests go first, so that none is left without its chunks."""
        self.store.delete([self.manifest_key(snapshot) for snapshot in self.stored()])
        self.store.delete([f"{self.prefix}/{key}" for key in self.store.keys(self.prefix)])

    def _local(self, snapshot: Snapshot, name: str) -> bytes | None:
        if self.outbox:
            with suppress(FileNotFoundError):
                return (self.outbox / snapshot.name / name).read_bytes()
        return None


def series_below(store: Store, directory: str) -> set[str]:
    """Those that have a snapshot, relative to `directory`."""
    names = (key.partition("/snapshots/") for key in store.keys(directory))
    return {series for series, _, manifest in names if Snapshot.named(manifest)}


def _parsed(names: list[str]) -> list[Snapshot]:
    return sorted(filter(None, map(Snapshot.named, names)), reverse=True)
