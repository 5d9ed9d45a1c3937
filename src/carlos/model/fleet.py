"""What a fleet keeps in its catalog, where an instance goes, and how a takeover marks its data.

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
CUTOFFS_KEPT = 20
_SLACK = 1.1


class FleetSettings(Record):
    """The settings that all boxes of a fleet must share."""

    sealed_check: str
    store: str | None = None  # once a box has reached it
    recovered_at: float = 0  # of the latest --recover


class BoxRecord(Record):
    """A box of the fleet, whether it is up or down."""

    name: str
    disk: str  # the id of its data directory
    address: str
    window: float
    capacity: int  # how many instances it could have awake
    version: str
    snapshot_format: int = 1  # the highest that it reads
    draining: bool = False
    stopped: bool = False  # on purpose
    # The instances whose data it could not save as it stopped. No other box takes them.
    unsaved: frozenset[str] = frozenset()


class Presence(Record):
    """The record that a box is up. etcd deletes it when the box's lease ends."""

    disk: str
    place: str  # the boot of its machine, and the inode of its directory
    lease: int


class Owner(Record):
    """The box that owns an instance, or that last did."""

    box: str
    disk: str
    epoch: int
    released: bool = False


class SavedMeter(Record):
    at: float


def last_box(owner: Owner | None, boxes: Mapping[str, BoxRecord]) -> BoxRecord | None:
    """The box that owned an instance and did not release it.

    None if that box has been removed, or has a new disk.
    """
    box = boxes.get(owner.box) if owner and not owner.released else None
    return box if owner and box and box.disk == owner.disk else None


def may_be_taken(
    instance_id: str, owner: Owner | None, boxes: Mapping[str, BoxRecord], *, spares_lost: bool
) -> bool:
    """Whether an instance whose owner is not present can be claimed.

    A box that has just joined passes `spares_lost`. After an outage of etcd the lost boxes are
    coming back too, each with newer data than the store has.
    """
    box = last_box(owner, boxes)
    return box is None or not (instance_id in box.unsaved or (spares_lost and not box.stopped))


def lost_box(owner: Owner, boxes: Mapping[str, BoxRecord]) -> str | None:
    """The name of an instance's former box, if that box went down without saving it."""
    box = last_box(owner, boxes)
    return None if owner.released or (box and box.stopped) else owner.box


def place(
    orphans: Iterable[str], boxes: Iterable[BoxRecord], owned: Mapping[str, int]
) -> Iterator[tuple[str, str]]:
    """Assign each unowned instance to the box with the most free capacity.

    Every box works out the same result.
    """
    load, candidates = Counter(owned), [box for box in boxes if not box.draining]
    for instance_id in sorted(orphans) if candidates else ():
        best = min(candidates, key=lambda box: ((load[box.name] + 1) / box.capacity, box.name))
        load[best.name] += 1
        yield instance_id, best.name


def surplus(box: BoxRecord, owned: int, takers: Collection[BoxRecord], total: int) -> int:
    """How many instances a box has beyond its share.

    Some slack keeps instances from moving back and forth.
    """
    share = total * box.capacity / max(box.capacity, sum(taker.capacity for taker in takers))
    return max(0, owned - ceil(share * _SLACK))


def taken_over(status: DataStatus, now: float, lost_box: str | None) -> DataStatus:
    """The data's status after a takeover.

    It has a new epoch, so nothing that the former box uploads from now on counts.
    """
    replica, is_confirmed = status.replica, status.confirmed_epoch == status.epoch
    status = status.but(
        epoch=status.epoch + 1,
        confirmed_epoch=status.epoch + 1,
        dropped=bool(status.stored or replica or status.log_is_ahead),
        replica=replica and replica.but(after=status.number, until=replica.until or now),
    )
    if lost_box is None:
        return status
    lost_epoch = status.epoch - 1
    status = status.but(
        cutoffs=[*status.cutoffs, (lost_epoch, status.number)][-CUTOFFS_KEPT:],
        unsearched=status.unsearched or (lost_epoch, now),
    )
    if is_confirmed:
        return status
    text = f"box {lost_box} was lost, so the data is what had reached the store"
    return status.with_notice(Notice(at=now, text=text))
