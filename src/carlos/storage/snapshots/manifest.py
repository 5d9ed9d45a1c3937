"""A snapshot's list of files. docs/snapshot-format.md describes it for other readers."""

import hashlib
import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Literal

from carlos.base.files import require_known_format
from carlos.model.errors import Damaged
from carlos.model.snapshots import Contents, Snapshot

FORMAT = 2  # a manifest in which no files share a chunk is still written as format 1
MANIFEST = "manifest.json"  # its name beside the chunks of a snapshot that awaits upload


@dataclass
class Entry:
    """One path. A capture fills it in place, as copies would take most of its time."""

    path: str
    kind: Literal["database", "file", "directory", "link"]
    mode: int = 0
    size: int = 0
    chunks: list[str] = field(default_factory=list)
    target: str = ""
    modified: float = field(default=0, compare=False)
    # The hashes of a parked database itself, where its chunks include what was in its log.
    on_disk: list[str] = field(default_factory=list)
    # While the file has this stamp, it should match those hashes, or else its chunks.
    stamp: str = field(default="", compare=False)
    offset: int | None = None  # in its one chunk, if it shares that with other small files
    pieces: str = field(default="", compare=False)  # their hashes, in base64


_FIELDS = {entry_field.name for entry_field in fields(Entry)}


@dataclass(frozen=True)
class Manifest:
    files: list[Entry]
    databases: list[str]
    about: dict[str, str]
    damaged: list[str] = field(default_factory=list)  # databases that failed, or had gone
    moment: int = field(default=0, compare=False)  # when its capture began, in Unix milliseconds

    @property
    def chunks(self) -> set[str]:
        return {chunk for entry in self.files for chunk in entry.chunks}

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files)

    @property
    def contents(self) -> Contents:
        has_files = any(entry.kind != "directory" for entry in self.files)
        damaged = tuple(entry.path for entry in self.files if entry.path in self.damaged)
        return Contents(tuple(self.databases), has_files, damaged)

    @property
    def is_packed(self) -> bool:
        return any(entry.offset is not None for entry in self.files)

    def encode(self, unnamed: Snapshot) -> tuple[Snapshot, bytes]:
        format = FORMAT if self.is_packed else 1
        document = {"format": format, "epoch": unnamed.epoch, **vars(self)}
        document["files"] = [vars(entry) for entry in self.files]
        encoded = json.dumps(document).encode()
        return replace(unnamed, size=self.size, checksum=_checksum(encoded)), encoded

    @classmethod
    def decode(cls, snapshot: Snapshot, encoded: bytes | None) -> "Manifest":
        if encoded is None or _checksum(encoded) != snapshot.checksum:
            raise Damaged(f"the manifest of {snapshot} is {'damaged' if encoded else 'missing'}")
        document = json.loads(encoded)
        require_known_format(snapshot, document["format"], FORMAT)
        files = [
            Entry(
                **(
                    entry
                    if entry.keys() <= _FIELDS
                    else {k: entry[k] for k in _FIELDS & entry.keys()}
                )
            )
            for entry in document["files"]
        ]
        return cls(
            files,
            document["databases"],
            document["about"],
            document.get("damaged", []),
            document.get("moment", 0),
        )

    @classmethod
    def at(cls, path: Path, snapshot: Snapshot | None) -> "Manifest | None":
        """The one in this local file, if it is that snapshot's."""
        try:
            return cls.decode(snapshot, path.read_bytes()) if snapshot else None
        except (FileNotFoundError, Damaged):
            return None


def _checksum(encoded: bytes) -> str:
    return hashlib.sha256(encoded).hexdigest()[:32]
