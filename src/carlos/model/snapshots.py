"""What a snapshot is called, and which snapshots are kept."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from functools import cached_property

from carlos.model.times import DAY, HOUR, MINUTE, format_time

KEEP_RECENT = 10
KEEP_HOURLY = 24
KEEP_DAILY = 30
KEEP_DELIBERATE = 20
THIN_EVERY = 5  # snapshots; thinning reads every manifest that stays
DAMAGED = "-damaged"  # ends the occasion of a snapshot that holds a file which failed its check

_ONLINE_KEPT_EVERY = 5 * MINUTE

_STAMP = "%Y%m%dT%H%M%SZ"
_NAME = re.compile(r"(\d+)_(\d+)_(\d{8}T\d{6}Z)_([a-z-]+)_(\d+)_([0-9a-f]{32})\.json")


class Occasion(StrEnum):
    PARK = "park"
    ONLINE = "online"
    BACKUP = "backup"
    BEFORE_RELEASE = "before-release"
    BEFORE_MIGRATION = "before-migration"
    BEFORE_RESTORE = "before-restore"
    BEFORE_IMPORT = "before-import"
    RESTORED = "restored"
    IMPORTED = "imported"
    COPIED = "copied"
    REPAIR = "repair"


ROUTINE = (Occasion.PARK, Occasion.ONLINE)  # skipped when nothing has changed


@dataclass(frozen=True)
class Contents:
    """What a local copy is known to hold, so that a missing database is noticed."""

    databases: tuple[str, ...] = ()  # sound, and with something in them
    has_files: bool = False
    damaged: tuple[str, ...] = ()  # databases that the app left damaged


@dataclass(frozen=True, order=True)
class Snapshot:
    """Identifies a snapshot. Every field is in its manifest's name, so a listing reads no file."""

    epoch: int
    number: int
    taken_at: int
    occasion: str
    size: int = 0
    checksum: str = ""  # of the manifest

    @classmethod
    def named(cls, name: str | None) -> "Snapshot | None":
        if not (match := _NAME.fullmatch(name or "")):
            return None
        epoch, number, stamp, occasion, size, checksum = match.groups()
        taken_at = datetime.fromisoformat(stamp).timestamp()
        return cls(int(epoch), int(number), int(taken_at), occasion, int(size), checksum)

    @cached_property
    def name(self) -> str:
        stamp = datetime.fromtimestamp(self.taken_at, UTC).strftime(_STAMP)
        order = f"{self.epoch:06}_{self.number:08}"
        return f"{order}_{stamp}_{self.occasion}_{self.size}_{self.checksum}.json"

    @property
    def is_damaged(self) -> bool:
        return self.occasion.endswith(DAMAGED)

    def __str__(self) -> str:
        return f"snapshot {self.number} of {format_time(self.taken_at)}"


def retained(snapshots: Collection[Snapshot]) -> set[Snapshot]:
    """The snapshots to keep. The damaged are counted apart, so they never age out a sound one."""
    damaged = {snapshot for snapshot in snapshots if snapshot.is_damaged}
    return _retained(damaged) | _retained({*snapshots} - damaged)


def _retained(snapshots: Collection[Snapshot]) -> set[Snapshot]:
    """Apply the retention rules.

    Only hours and days that have a snapshot count, so time alone never removes one.
    """
    newest_first = sorted(snapshots, reverse=True)
    recent: dict[object, Snapshot] = {}
    deliberate = []
    for snapshot in newest_first:
        occasion = snapshot.occasion.removesuffix(DAMAGED)
        # Online snapshots can come every second, and would push out all that is a minute old.
        is_online = occasion == Occasion.ONLINE
        recent.setdefault(
            snapshot.taken_at // _ONLINE_KEPT_EVERY if is_online else snapshot, snapshot
        )
        if occasion not in ROUTINE:
            deliberate.append(snapshot)
    kept = {*list(recent.values())[:KEEP_RECENT], *deliberate[:KEEP_DELIBERATE]}
    for period, count in ((HOUR, KEEP_HOURLY), (DAY, KEEP_DAILY)):
        last_of_each: dict[int, Snapshot] = {}
        for snapshot in newest_first:
            last_of_each.setdefault(snapshot.taken_at // period, snapshot)
        kept.update(list(last_of_each.values())[:count])
    return kept
