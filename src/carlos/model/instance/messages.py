"""What goes into the machine and what comes out of it.

In go events: news, requests, and the results of work. Out come effects: work, which reports
exactly one result later, and notes, which are carried out at once.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from carlos.model.errors import CarlosError
from carlos.model.lifecycle import DEBUG, Cause, Door, Ending
from carlos.model.records import DataStatus, LastGood, Notice, Release, Replica
from carlos.model.run_spec import RunSpec
from carlos.model.snapshots import Contents, Occasion, Snapshot


class Now(NamedTuple):
    monotonic: float
    utc: float


# Requests. Each gets one Reply, unless it is withdrawn first.


@dataclass(frozen=True, kw_only=True)
class Request:
    ticket: int = 0
    is_granted: bool = False  # it has its reply, and lasts until it is withdrawn


@dataclass(frozen=True)
class Enter(Request):
    """Get the id of a serving process. A tick or a command then lasts until it is withdrawn."""

    door: Door
    detail: str


@dataclass(frozen=True)
class Confirm(Request):
    """Start what should run now, without waiting out a back-off, and reply once it serves."""

    detail: str


@dataclass(frozen=True)
class Try(Request):
    """Run a change on this instance alone, and reply once it has answered.

    The new process serves when the change has been declared. Withdrawing before that gives it up.
    """

    change: Callable[[RunSpec], RunSpec]
    detail: str


@dataclass(frozen=True)
class Flush(Request):
    """Reply once a response may go out: the store has all writes so far, or waiting is given up."""

    position: int = 0
    since: float = 0


@dataclass(frozen=True)
class Save(Request):
    """Reply with a snapshot of the present data once the store has it, or None for no data.

    Without an occasion no snapshot is taken, and the reply is the newest that exists.
    """

    occasion: Occasion | None
    reads_back: bool = False  # verify it in the store, and save afresh if it is damaged there
    is_captured: bool = False
    snapshot: Snapshot | None = None


@dataclass(frozen=True)
class Replace(Request):
    """Stop the app, save its data, and put the directory `built/data` in its place."""

    built: str
    contents: Contents
    about: Mapping[str, str]
    is_import: bool
    keeps_other_files: bool = False  # `built` holds only the main database
    fetch_failed: bool = False
    is_captured: bool = False
    snapshot: Snapshot | None = None  # of the old data
    installed: "Installed | None" = None


@dataclass(frozen=True)
class Examine(Request):
    """Check a sleeper's copy, and reply with its fault in words, if it has one."""


@dataclass(frozen=True)
class Audit(Request):
    """Hash a sleeper's copy against a snapshot. The reply is None if the app is running."""

    snapshot: Snapshot | None
    is_restorable: bool  # that snapshot could replace a file that has rotted


@dataclass(frozen=True)
class Read(Request):
    """Keep the snapshots and the local copy where they are, until this is withdrawn."""


@dataclass(frozen=True)
class Amend(Request):
    """Change fields of the data's status, and reply once the catalog has them."""

    changes: Mapping[str, Any] = field(default_factory=dict)
    notice: str | None = None


@dataclass(frozen=True)
class Evict(Request):
    """Remove a sleeper's copy if this snapshot holds all of it. Replies with the bytes freed."""

    verified: Snapshot


@dataclass(frozen=True)
class Leave(Request):
    """Stop it, save it, and release it to another box. Replies with whether it left."""

    only_if_asleep: bool


@dataclass(frozen=True)
class Delete(Request):
    purge: bool


WAITING_ON_DATA = (Save, Replace, Examine, Audit, Read, Amend, Evict, Leave)


def occasion_of(request: Save | Replace) -> Occasion | None:
    if isinstance(request, Save):
        return request.occasion
    return Occasion.BEFORE_IMPORT if request.is_import else Occasion.BEFORE_RESTORE


def is_debugging(request: Request) -> bool:
    return isinstance(request, Enter) and request.door is DEBUG


def is_part_of_leaving(request: Request) -> bool:
    if isinstance(request, Save):
        return request.reads_back and request.occasion is not None
    return isinstance(request, Leave)


# News.


@dataclass(frozen=True)
class Declared:
    spec: RunSpec


@dataclass(frozen=True)
class Withdrawn:
    ticket: int


@dataclass(frozen=True)
class Wake:
    """The time that the app gave as its next due has come."""

    detail: str


@dataclass(frozen=True)
class Sleep:
    """The sleep verdict, or a lack of room, says that it stops now."""

    ending: Ending


@dataclass(frozen=True)
class Exited:
    process: int
    how: str
    output: str


@dataclass(frozen=True)
class Surveyed:
    """After the box's start: the size of its copy if the store has all of that, or else None."""

    size: int | None


class Wrote:
    """The app has changed its files."""


class StoreEmptied:
    pass


class ThinningDue:
    pass


class ShutDown:
    pass


class Fenced:
    """This box may no longer act on the instance."""


class Alarm:
    """The time of the last SetAlarm has come."""


# Work. Whoever carries it out also sees the state that asked for it.


class Work:
    """Two pieces of work are equal only if they are the same piece."""


@dataclass(frozen=True, eq=False)
class Admit(Work):
    """Wait for a start slot and, at the beginning of a wake, for room."""

    needs_room: bool
    needs_slot: bool = True


@dataclass(frozen=True, eq=False)
class Prepare(Work):
    """Fetch and build a release, if this box lacks it."""

    spec: RunSpec


@dataclass(frozen=True, eq=False)
class Migrate(Work):
    spec: RunSpec
    releases: tuple[Release, ...]


@dataclass(frozen=True, eq=False)
class Launch(Work):
    """Start a process. The result is the status of its first answer."""

    process: int
    spec: RunSpec
    is_bare: bool = False  # only a stand-in for the app, beside which commands run


@dataclass(frozen=True, eq=False)
class Drain(Work):
    """Let a process that takes no new requests finish its open ones."""

    process: int
    asks_next_due: bool


@dataclass(frozen=True, eq=False)
class Terminate(Work):
    process: int


class Search(Work):
    """Find what a lost box put in the store without telling the catalog. Gives Found."""


@dataclass(frozen=True, eq=False)
class Check(Work):
    """Judge the local copy. Gives a Finding, or Installed if it finished an installation."""

    is_urgent: bool


class Fetch(Work):
    """Restore the local copy from the newest snapshot that verifies. Gives Installed."""


@dataclass(frozen=True, eq=False)
class Install(Work):
    """Put restored or imported data in place of the local copy. Gives Installed."""

    request: Replace


class Unstage(Work):
    """Remove the record of an installation. Gives the new copy's fingerprint."""


@dataclass(frozen=True, eq=False)
class Open(Work):
    """Make ready for a process. Before a migration, that includes a copy that undoes it."""

    spec: RunSpec


@dataclass(frozen=True, eq=False)
class Suspend(Work):
    """Freeze a process that has no open request."""

    process: int


@dataclass(frozen=True, eq=False)
class Resume(Work):
    """Thaw a suspended process, and wait until it answers."""

    process: int


@dataclass(frozen=True, eq=False)
class KeepMigration(Work):
    """Discard the copy that would undo a migration. Gives the releases that have now run."""

    spec: RunSpec


class Close(Work):
    """Undo Open. Gives Sealed if the app stopped cleanly."""


@dataclass(frozen=True, eq=False)
class Compare(Work):
    """Hash the local copy against a snapshot. Gives the reply to an Audit."""

    request: Audit


class Drop(Work):
    """Remove an evicted copy, unless it has changed. Gives whether it did."""


class Discard(Work):
    """Remove what this box has of an instance that it has released."""


class Purge(Work):
    pass


@dataclass(frozen=True, eq=False)
class Capture(Work):
    """Take a snapshot into the outbox. Gives Captured, or None if there has never been data."""

    occasion: Occasion
    number: int
    position: int
    at_rest: str | None  # the copy's fingerprint, if no process is using it
    is_afresh: bool  # it builds on nothing that the store has
    is_urgent: bool
    tickets: frozenset[int]  # the requests that it serves
    for_start: RunSpec | None
    is_forced: bool  # even if nothing has changed, because it must supersede the log
    moment: int  # in Unix milliseconds; it orders snapshots and the log's entries
    size: int | None = None  # of a copy at rest


@dataclass(frozen=True, eq=False)
class Append(Work):
    """Put what the running app has changed in the log. Gives Appended."""

    position: int
    moment: int
    base: Snapshot | None  # for a new chain of entries
    begins_chain: bool
    is_forced: bool  # even if nothing has changed, because it must supersede a snapshot or the log
    began: float
    follows: int = 0  # the moment of the last entry that is known to be in the store


@dataclass(frozen=True, eq=False)
class Upload(Work):
    """Put a snapshot in the store, and drop older ones from the outbox."""

    snapshot: Snapshot
    is_urgent: bool


@dataclass(frozen=True, eq=False)
class Dequeue(Work):
    """Remove an uploaded snapshot from the outbox."""

    snapshot: Snapshot


class Thin(Work):
    """Remove from the store what retention does not keep."""


@dataclass(frozen=True, eq=False)
class Verify(Work):
    request: Save


@dataclass(frozen=True, eq=False)
class Commit(Work):
    """Write to the catalog, if the owner record is unchanged. Gives whether it was."""

    status: DataStatus
    last_good: LastGood


class Disown(Work):
    """Mark the owner record as released. If this fails, it is known not to have applied."""


# Results of work.


class Done(NamedTuple):
    work: Work
    result: Any = None


class Failed(NamedTuple):
    work: Work
    error: CarlosError


class Cancelled(NamedTuple):
    """Cancelled work has left the local copy as it was."""

    work: Work


@dataclass(frozen=True)
class Found:
    snapshot: Snapshot | None
    replica: Replica | None
    has_log: bool = False  # that is later than the newest snapshot
    last_entry: int = 0  # the moment at which the log ends


@dataclass(frozen=True)
class Appended:
    has_entry: bool
    has_files: bool
    wants_snapshot: bool  # its chain is so long that a restore would be slow
    needs_snapshot: bool = False  # a box that cannot read the log could take the instance over


@dataclass(frozen=True)
class Finding:
    fingerprint: str
    size: int
    has_files: bool
    outbox: Snapshot | None = None
    saved_as: str | None = None  # the name of a snapshot that holds exactly these files
    migrated: tuple[str, ...] = ()
    version: str | None = None
    is_absent: bool = False
    was_changed: bool = False  # while the instance slept, but it passed its check
    fault: str | None = None
    unreadable: tuple[str, ...] = ()  # databases, after a crash; the other files are sound


@dataclass(frozen=True)
class Installed:
    epoch: int
    contents: Contents
    notice: Notice | None = None
    news: str | None = None  # for the webhook
    set_aside: str | None = None  # where the old files went
    fetched: Snapshot | None = None  # the newest in the store, and nothing was wrong


@dataclass(frozen=True)
class Sealed:
    fingerprint: str
    contents: Contents


@dataclass(frozen=True)
class Captured:
    snapshot: Snapshot
    is_new: bool  # otherwise `snapshot` already held the same
    contents: Contents
    damage: str | None = None  # what failed its check, and was saved as it is


Event = (
    Request | Declared | Withdrawn | Wake | Sleep | Exited | Surveyed | Wrote | StoreEmptied
    | ThinningDue | ShutDown | Fenced | Alarm | Done | Failed | Cancelled
)  # fmt: skip


# Notes.


@dataclass(frozen=True)
class Reply:
    ticket: int
    result: Any = None
    error: CarlosError | None = None


@dataclass(frozen=True)
class Cancel:
    work: Work


@dataclass(frozen=True)
class SetAlarm:
    at: float | None


class Cut:
    """End every open request and tick."""


@dataclass(frozen=True)
class Woke:
    cause: Cause
    detail: str


@dataclass(frozen=True)
class Serve:
    """New requests go to this process from now on."""

    process: int
    is_first: bool  # of this awake period


@dataclass(frozen=True)
class Slept:
    ending: Ending
    seconds: float  # that the stop took
    is_suspended: bool


@dataclass(frozen=True)
class Saved:
    snapshot: Snapshot


@dataclass(frozen=True)
class Recovered:
    message: str


@dataclass(frozen=True)
class Trouble:
    message: str
    news: str | None = None  # for the webhook


Note = Reply | Cancel | SetAlarm | Cut | Woke | Serve | Slept | Saved | Recovered | Trouble
Effect = Work | Note
