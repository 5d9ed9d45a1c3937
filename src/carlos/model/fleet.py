"""What a fleet keeps in its catalog, where an instance goes, and what a takeover makes of data.

- A box is present for as long as its lease lasts, and can commit nothing once it has ended.
- An instance's owner is the box that its `Owner` names, while that is present with that disk.
- Only the new owner writes an `Owner`, and only over one that is released or names no such box.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from math import ceil

from carlos.model.records import DataStatus, Notice, Record

LEASE = 15
LEASE_MARGIN = 3  # a box stops this long before its lease could run out
_CUTOFFS_KEPT = 20
_SLACK = 1.1


class FleetSettings(Record):
    """What all boxes must have in common."""

    sealed_check: str
    store: str | None = None  # once a box has reached it
    recovered_at: float = 0  # of the latest --recover


class BoxRecord(Record):
    name: str
    disk: str  # the id of its data directory
    address: str
    window: float
    capacity: int  # how many instances it could have awake
    version: str
    draining: bool = False
    stopped: bool = False  # on purpose,
    unsaved: frozenset[str] = (
        frozenset()
    )  # with all data in the store but these instances', which nobody takes


class Presence(Record):
    disk: str
    place: str  # the boot of its machine, and the inode of its directory
    lease: int


class Owner(Record):
    box: str
    disk: str
    epoch: int
    released: bool = False


class SavedMeter(Record):
    at: float


def last_box(owner: Owner | None, members: Mapping[str, BoxRecord]) -> BoxRecord | None:
    """The box that had an instance and kept it, unless that is removed or has a new disk."""
    member = members.get(owner.box) if owner and not owner.released else None
    return member if owner and member and member.disk == owner.disk else None


def may_be_taken(
    instance_id: str, owner: Owner | None, members: Mapping[str, BoxRecord], *, spares_lost: bool
) -> bool:
    """Whether an instance whose owner is not present can be claimed.

    A box that has just joined `spares_lost` boxes. After an outage of etcd they are coming back
    too, each with newer data than the store has.
    """
    box = last_box(owner, members)
    return box is None or not (instance_id in box.unsaved or (spares_lost and not box.stopped))


def lost_box(owner: Owner, members: Mapping[str, BoxRecord]) -> str | None:
    """The name of an instance's former box, if that went without saving it."""
    box = last_box(owner, members)
    return None if owner.released or (box and box.stopped) else owner.box


def place(
    orphans: Iterable[str], boxes: Iterable[BoxRecord], owned: Mapping[str, int]
) -> Iterator[tuple[str, str]]:
    """Each instance, and the box with the most free capacity. Every box works out the same."""
    load, candidates = Counter(owned), [box for box in boxes if not box.draining]
    for instance_id in sorted(orphans) if candidates else ():
        best = min(candidates, key=lambda box: ((load[box.name] + 1) / box.capacity, box.name))
        load[best.name] += 1
        yield instance_id, best.name


def surplus(box: BoxRecord, owned: int, takers: Collection[BoxRecord], total: int) -> int:
    """How many more it has than its share. The slack keeps instances from going to and fro."""
    share = total * box.capacity / max(box.capacity, sum(taker.capacity for taker in takers))
    return max(0, owned - ceil(share * _SLACK))


def taken_over(status: DataStatus, now: float, lost_box: str | None) -> DataStatus:
    """The status in a new epoch. Nothing that the former box uploads from now on counts."""
    replica = status.replica
    status = status.but(
        epoch=status.epoch + 1,
        dropped=bool(status.stored or replica),
        replica=replica and replica.but(after=status.number, until=replica.until or now),
    )
    if lost_box is None:
        return status
    lost_epoch = status.epoch - 1
    status = status.but(
        cutoffs=[*status.cutoffs, (lost_epoch, status.number)][-_CUTOFFS_KEPT:],
        unsearched=status.unsearched or (lost_epoch, now),
    )
    text = f"box {lost_box} was lost, so the data is what had reached the store"
    return status.with_notice(Notice(at=now, text=text))
