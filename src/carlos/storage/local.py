"""An instance's files on this box, and what the box notes beside them. Every call blocks.

A new data directory is built elsewhere and then renamed to `staged`. That rename is the commit:
whoever finds `staged` finishes the installation, however often that is interrupted.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import Field, ValidationError

from carlos.base import files
from carlos.base.files import require_known_format
from carlos.base.layout import InstancePaths, Layout
from carlos.model.errors import CarlosError
from carlos.model.records import Record
from carlos.model.snapshots import Contents, Snapshot
from carlos.storage.snapshots.manifest import MANIFEST, Manifest
from carlos.storage.snapshots.tree import Survey, survey

FORMAT = 1
ROTTED = "changed on disk with no sign of a write"


class _Versioned(Record):
    format: int = FORMAT


V = TypeVar("V", bound=_Versioned)


class Label(_Versioned):
    """What the box knows of the local copy."""

    epoch: int = 1
    contents: Contents = Contents()
    about: dict[str, str] = Field(default_factory=dict)  # travels with the data, in each snapshot
    fingerprint: str | None = None  # as of the last park,
    snapshot: str | None = None  # which this snapshot holds
    rot: tuple[str, int] | None = None  # a file that the drill condemned, and its mtime then

    @property
    def migrated(self) -> tuple[str, ...]:
        """The ids of the releases whose `release:` line has run on this data."""
        return tuple(self.about.get("migrated", "").split())


class Plan(_Versioned):
    """All that is left to do once a new data directory is staged."""

    label: Label
    set_aside_as: str | None = None  # None: what it replaces is of no more use
    notice: str | None = None
    news: str | None = None  # for the webhook
    at: float


@dataclass(frozen=True)
class Look:
    label: Label | None
    survey: Survey
    was_awake: bool  # since the last park
    staged: bool
    rot: str | None

    def is_all_in(self, snapshot: str | None) -> bool:
        label, saved = self.label, (self.survey.fingerprint, snapshot, None)
        return label is not None and (label.fingerprint, label.snapshot, label.rot) == saved


class LocalCopy:
    def __init__(self, paths: InstancePaths) -> None:
        self.paths = paths

    def label(self) -> Label | None:
        try:
            return _read(self.paths.label, Label)
        except (FileNotFoundError, ValidationError):
            return None

    def look(self) -> Look:
        paths, label, rot = self.paths, self.label(), None
        if label and label.rot and self._modified(label.rot[0]) == label.rot[1]:
            rot = f"{label.rot[0]} {ROTTED}"
        staged = paths.plan.exists() or paths.undo.exists()
        return Look(label, survey(paths.data), paths.awake.exists(), staged, rot)

    def condemn(self, label: Label, path: str) -> None:
        """Mark a file as rotted, so that checks fail until somebody writes to it."""
        self.write_label(label.but(rot=(path, self._modified(path))))

    def write_label(self, label: Label) -> None:
        files.write(self.paths.label, label.model_dump_json().encode())

    def move_old_home(self) -> bool:
        """Move a version 1 home directory into the data. Returns whether it held anything."""
        paths = self.paths
        files.remove_if_empty(paths.old_home)
        if not paths.old_home.exists():
            return False
        self.mark_awake()  # so that a check does not report a change made while asleep
        files.remove_if_empty(paths.home)
        is_taken = os.path.lexists(paths.home)
        files.publish(paths.old_home, paths.set_aside / files.new_id() if is_taken else paths.home)
        return True

    def mark_awake(self) -> None:
        files.make_directory(self.paths.data)
        with suppress(OSError):  # a full disk must not prevent a wake
            self.paths.awake.touch()

    def mark_parked(self, label: Label) -> None:
        if label == self.label():
            os.utime(self.paths.label)
        else:
            self.write_label(label)
        self.paths.awake.unlink(missing_ok=True)

    def parked_at(self) -> float:
        return self.paths.label.stat().st_mtime if self.paths.label.exists() else 0

    def enqueue(self, captured: Path, snapshot: Snapshot) -> None:
        files.publish(captured, self.paths.outbox / snapshot.name)

    def note_stored(self, snapshot: Snapshot) -> None:
        """Keep an uploaded snapshot's manifest as the basis: what need not be sent again."""
        manifest = self.paths.outbox / snapshot.name / MANIFEST
        files.write(self.paths.basis, manifest.read_bytes())

    def note_fetched(self, label: Label, snapshot: Snapshot, manifest: bytes) -> None:
        """Note that the copy is exactly this snapshot, so that it is not saved again unchanged.

        That holds only if the drill can compare each file with it. Otherwise a park follows.
        """
        saved = (one for one in Manifest.decode(snapshot, manifest).files if one.chunks)
        if any(one.on_disk or not one.stamp for one in saved):
            return
        files.write(self.paths.basis, manifest)
        fingerprint = survey(self.paths.data).fingerprint
        self.write_label(label.but(fingerprint=fingerprint, snapshot=snapshot.name))

    def dequeue(self, up_to: int, trash: Path) -> None:
        """Remove from the outbox the snapshots up to this number."""
        for path in list(self.paths.outbox.glob("*")):
            if (snapshot := Snapshot.named(path.name)) and snapshot.number <= up_to:
                path.rename(trash / path.name)

    def stage(self, built: Path, plan: Plan) -> None:
        """Commit `built/data` as the next local copy, which `install` then puts in place."""
        files.write(built / self.paths.plan.name, plan.model_dump_json().encode())
        files.remove_tree(self.paths.staged)
        files.publish(built, self.paths.staged)

    def leave_undo(self, built: Path, plan: Plan) -> None:
        """As `stage`, for a copy that is installed only if nobody discards it."""
        files.write(built / self.paths.plan.name, plan.model_dump_json().encode())
        files.publish(built, self.paths.undo)

    def discard_undo(self, trash: Path) -> None:
        self.paths.undo.rename(trash / "undo")
        files.sync(self.paths.root)

    def install(self, trash: Path) -> Plan:
        paths = self.paths
        if paths.undo.exists():
            files.remove_tree(paths.staged)
            files.publish(paths.undo, paths.staged)
        plan = _read(paths.plan, Plan)
        if (new := paths.staged / "data").exists():
            if plan.set_aside_as and os.path.lexists(paths.data):
                files.make_directory(paths.set_aside)
                paths.data.rename(paths.set_aside / plan.set_aside_as)
                files.sync(paths.set_aside)
            else:
                self.drop(trash)
            files.publish(new, paths.data)
        self.write_label(plan.label)
        paths.awake.unlink(missing_ok=True)
        return plan

    def unstage(self) -> None:
        files.remove_tree(self.paths.staged)
        files.sync(self.paths.root)

    def drop(self, trash: Path) -> None:
        """Move the copy to `trash` in one rename, so that no part is ever taken for the whole."""
        with suppress(FileNotFoundError):
            self.paths.data.rename(trash / "data")

    def disown(self, set_aside_as: str | None) -> bool:
        """Remove an instance's files, except its output and `set-aside/`.

        With `set_aside_as`, any data is first set aside under that name. Returns whether any was.
        """
        paths = self.paths
        if kept := bool(set_aside_as and survey(paths.data).has_files):
            files.publish(paths.data, paths.set_aside / (set_aside_as or ""))
        notes = (paths.staged, paths.undo, paths.outbox, paths.basis, paths.awake)
        for path in (*notes, paths.data, paths.temporary, paths.label):
            files.remove_tree(path)
        files.sync(paths.root)
        return kept

    def _modified(self, path: str) -> int:
        with suppress(OSError):
            return (self.paths.data / path).lstat().st_mtime_ns
        return 0


def sizes_if_saved(
    layout: Layout, copies: Iterable[tuple[str, str, str | None, bool]]
) -> list[int | None]:
    """Each copy's size if the store has all of it, and None if it needs a closer look.

    A copy is given as its app, its instance, its stored snapshot, and whether it was dropped.
    """

    def size(paths: InstancePaths, stored: str | None, is_dropped: bool) -> int | None:
        with suppress(OSError, CarlosError):
            look = LocalCopy(paths).look()
            is_waiting = any(
                d.exists() and any(d.iterdir()) for d in (paths.outbox, paths.old_home)
            )
            if look.was_awake or look.staged or is_waiting:
                return None
            if is_dropped:
                return None if look.survey.has_files else 0
            if stored:
                is_saved = look.is_all_in(stored) and paths.basis.exists()
                return look.survey.size if is_saved else None
            if not (look.survey.has_files or (look.label and look.label.contents.has_files)):
                return 0
        return None

    return [
        size(layout.instance(app, instance), stored, is_dropped)
        for app, instance, stored, is_dropped in copies
    ]


def _read(path: Path, shape: type[V]) -> V:
    content = path.read_bytes()
    require_known_format(path, _Versioned.model_validate_json(content).format, FORMAT)
    return shape.model_validate_json(content)
