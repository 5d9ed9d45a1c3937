"""What a box knows about one instance, the changes that are allowed, and what must always hold.

The state has three parts that move independently: ownership, process and local copy.

Whether the store has everything is told by three positions. `local` rises whenever the files may
have changed. `captured` is the position that the newest snapshot holds. `stored` follows it once
the store has that snapshot. They start at 1, 0 and 0, so data is unsaved until shown otherwise.
Between snapshots, `logged` is the position that the log in the store holds.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from carlos.model.errors import CarlosError, StoreDown
from carlos.model.instance import messages as m
from carlos.model.lifecycle import Cause, Ending, State
from carlos.model.records import DataStatus, InstanceRecord, LastGood, Release
from carlos.model.run_spec import RunSpec
from carlos.model.snapshots import Occasion, Snapshot

R = TypeVar("R", bound=m.Request)


class Ownership(StrEnum):
    OWNED = "owned"
    LEAVING = "leaving"  # it is being stopped and saved for another box
    RELEASING = "releasing"  # the catalog is being told that any box may take it
    RELEASED = "released"  # the local copy is being removed
    FENCED = "fenced"  # another box may own it by now
    DELETING = "deleting"
    KEPT = "kept"  # deleted, but not its data
    PURGING = "purging"
    GONE = "gone"


class Copy(StrEnum):
    """The instance's data directory on this box."""

    UNCHECKED = "unchecked"
    SOUND = "sound"
    IN_USE = "in use"
    ABSENT = "absent"  # the data is in the store alone
    DAMAGED = "damaged"  # missing, changed behind the app's back, or unreadable after a crash


class Stage(StrEnum):
    """How far the start of a process has come."""

    SAVING = "saving"  # the data of the process that it replaces
    QUEUED = "queued"
    CLEARING = "clearing"  # earlier processes are being ended
    PREPARING = "preparing"  # the release
    OPENING = "opening"  # the data
    MIGRATING = "migrating"
    LAUNCHING = "launching"
    TRYING = "trying"  # it has answered, and its change awaits being made final
    RECORDING = "recording"
    RESUMING = "resuming"  # a suspended process is thawed in place of a new one
    DEBUGGING = "debugging"  # commands run on the data, and the app does not


# The machine makes no other change. docs/architecture.md has diagrams made from these tables.
OWNERSHIP_CHANGES = {
    (Ownership.OWNED, Ownership.LEAVING): "a drain or a rebalance",
    (Ownership.LEAVING, Ownership.OWNED): "a save fails",
    (Ownership.LEAVING, Ownership.RELEASING): "stopped and safe",
    (Ownership.RELEASING, Ownership.OWNED): "the catalog refuses",
    (Ownership.RELEASING, Ownership.RELEASED): "the catalog agrees",
    (Ownership.RELEASED, Ownership.GONE): "its copy is removed",
    (Ownership.OWNED, Ownership.DELETING): "delete",
    (Ownership.LEAVING, Ownership.DELETING): "delete",
    (Ownership.PURGING, Ownership.DELETING): "delete, after a failed purge",
    (Ownership.DELETING, Ownership.KEPT): "stopped, with a last snapshot",
    (Ownership.KEPT, Ownership.OWNED): "undelete",
    (Ownership.PURGING, Ownership.GONE): "its files are removed",
    (Ownership.FENCED, Ownership.GONE): "no process or work is left",
    **{
        (before, Ownership.PURGING): "purge"
        for before in (Ownership.OWNED, Ownership.LEAVING, Ownership.DELETING, Ownership.KEPT)
    },
    **{
        (before, Ownership.FENCED): "the lease is lost"
        for before in Ownership
        if before not in (Ownership.FENCED, Ownership.GONE)
    },
}
PROCESS_CHANGES = {
    (State.ASLEEP, State.WAKING): "a visitor, a tick or a command",
    (State.FAILED, State.WAKING): "the same, after a back-off",
    (State.WAKING, State.AWAKE): "the app answers",
    (State.AWAKE, State.WAKING): "a change that must run alone",
    (State.WAKING, State.STOPPING): "the start fails",
    (State.AWAKE, State.STOPPING): "idle, crashed, or told to stop",
    (State.STOPPING, State.ASLEEP): "no process is left",
    (State.STOPPING, State.FAILED): "the same, after a failed start",
    (State.STOPPING, State.SUSPENDED): "its process is frozen",
    (State.SUSPENDED, State.WAKING): "a visitor, a tick or a command",
    (State.SUSPENDED, State.STOPPING): "a change, a day's sleep, or low memory",
    (State.FAILED, State.ASLEEP): "what failed is replaced",
}
COPY_CHANGES = {
    (Copy.UNCHECKED, Copy.SOUND): "it passes its check",
    (Copy.UNCHECKED, Copy.ABSENT): "none is expected",
    (Copy.UNCHECKED, Copy.DAMAGED): "it fails its check",
    (Copy.SOUND, Copy.IN_USE): "a process starts",
    (Copy.IN_USE, Copy.UNCHECKED): "no process is left",
    (Copy.SOUND, Copy.UNCHECKED): "it is needed, replaced or evicted",
    (Copy.ABSENT, Copy.UNCHECKED): "it is fetched",
    (Copy.DAMAGED, Copy.UNCHECKED): "it is restored",
    (Copy.DAMAGED, Copy.ABSENT): "no files and no snapshot are left",
}

# The ownerships in which this box saves the data and writes its status.
_RESPONSIBLE = frozenset({Ownership.OWNED, Ownership.LEAVING, Ownership.DELETING, Ownership.KEPT})
_CLOSED_BY = {
    Ownership.LEAVING: Ending.MOVED,
    Ownership.RELEASING: Ending.MOVED,
    Ownership.RELEASED: Ending.MOVED,
    Ownership.FENCED: Ending.SHUTDOWN,
    Ownership.DELETING: Ending.DELETED,
    Ownership.KEPT: Ending.DELETED,
    Ownership.PURGING: Ending.DELETED,
    Ownership.GONE: Ending.DELETED,
}
_DOWN = frozenset({State.ASLEEP, State.FAILED})


@dataclass(frozen=True)
class Settings:
    """The same for every instance of a box."""

    drain: float  # the seconds that open requests get when their instance must stop
    keeps_log: bool
    is_store_remote: bool  # it is not on the box's own disk
    is_fleet: bool


@dataclass(frozen=True)
class Process:
    id: int
    spec: RunSpec


@dataclass(frozen=True)
class Start:
    """A new process on its way to serving."""

    spec: RunSpec
    stage: Stage
    is_alone: bool  # no other process of the instance runs beside it, so it opens the data
    is_retry: bool
    is_bare: bool = False  # it is for commands alone, so nothing migrates or serves
    has_saved: bool = False  # the data as it was before this release
    process: int | None = None
    probe: int | None = None  # the status of its first answer


@dataclass(frozen=True)
class Failure:
    spec: RunSpec
    reason: str
    output: str
    retry_at: float
    crash: bool  # it had been ready, so a request may start it again without waiting
    blames_data: bool = False  # no other version would have started either

    def __str__(self) -> str:
        if not self.output:
            return self.reason
        return f"{self.reason} (last output: {self.output.splitlines()[-1][:200]})"


@dataclass(frozen=True)
class Retry:
    """Work on the data has failed, and is tried again at a time."""

    failures: int
    at: float
    error: CarlosError


class InstanceState:
    """One value of the state. Only `machine.step` changes it, and only a fresh copy.

    The defaults live on the class, so that a sleeper holds little. Times are on the monotonic
    clock unless they say UTC.
    """

    # Ownership.
    ownership = Ownership.OWNED
    is_shutting_down = False
    cut_at: float | None = None  # when open requests are cut, while the instance is closing

    # What should run.
    declared: RunSpec | None = None
    trial: m.Try | None = None
    wanted: RunSpec | None = None  # `declared`, with the trial's change
    spec: RunSpec | None = None  # `wanted`, or what ran before if that has failed here

    # Processes.
    process = State.ASLEEP
    woken_by: tuple[Cause, str] | None = None
    admitted_at: float | None = None  # when this awake period began
    start: Start | None = None
    serving: Process | None = None
    suspended: Process | None = None  # frozen, or about to be
    suspended_at: float | None = None  # once it is frozen
    draining: frozenset[int] = frozenset()  # replaced, and finishing their open requests
    ending: frozenset[int] = frozenset()  # told to exit
    launched = 0
    last_served: RunSpec | None = None  # in this awake period
    stopping: tuple[Ending, float] | None = None  # why, and since when
    failure: Failure | None = None
    failures_in_a_row = 0
    failed_overlap: str | None = None  # the signature of a spec that failed beside the old process

    # The local copy.
    copy = Copy.UNCHECKED
    awaits_survey = False  # the box has just started, and looks at all its sleepers at once
    finding: m.Finding | None = None  # of the last check, unless that found the copy sound
    sealed: str | None = None  # its fingerprint at the last clean stop or passed check
    stopped_cleanly = False
    is_staged = False  # a new copy is installed, and the catalog must hear so before it is used
    is_migrating = False  # the copy holds a migration that may yet be undone
    migrated: tuple[str, ...] = ()  # the releases whose `release:` line has run on it
    version: str | None = None  # of the release that last served from it
    size = 0
    damage: str | None = None  # what the newest snapshot holds that failed its check

    # Saving.
    local = 1
    captured = 0
    stored = 0
    outbox: Snapshot | None = None  # the newest snapshot on this disk, until the catalog names it
    knows_outbox = False
    last_number = 0  # the highest that a capture may have used
    next_occasion: Occasion | None = None
    repair_from: int | None = None  # snapshots build on nothing until this number is uploaded
    save_at: float | None = None
    unsent_since: float | None = None  # UTC: the oldest capture that the store lacks
    thin_is_due = False

    # The log, and the responses that wait for it.
    written = 0  # the position of the last write that was noticed
    logged = 0
    written_at: float | None = None  # UTC: the oldest noticed write that the store lacks
    append_at = 0.0  # when it is next due, unless a response waits
    moment = 0  # that of the last capture or append
    log_tail: int | None = None  # the moment of an entry that no snapshot has superseded yet
    last_entry = 0  # the moment of the last entry that this box has stored
    last_entry_due: float | None = None  # when the catalog is to hear of that
    unreadable: m.Append | None = None  # to an older box, so it counts only once a snapshot follows
    needs_entry = False
    needs_chain = False
    is_lagging = False  # the log could not keep up, so responses have stopped waiting for it
    passes = False  # responses go out unconfirmed, and a fleet's catalog says so
    unconfirmed_since: float | None = None  # UTC

    # The catalog. A crash must find `last_good_on_crash` there, and not `last_good`.
    last_good_on_crash: LastGood | None = None

    # What is asked of it, and the work under way: at most one of each kind.
    requests: tuple[m.Request, ...] = ()
    launch: m.Work | None = None
    job: m.Work | None = None  # has the local copy to itself, but for an online capture
    capture: m.Capture | None = None
    append: m.Append | None = None
    transfer: m.Work | None = None
    commit: m.Work | None = None
    cancelled: frozenset[m.Work] = frozenset()
    job_retry: Retry | None = None  # for captures too
    transfer_retry: Retry | None = None
    append_retry: Retry | None = None
    commit_retry: Retry | None = None
    alarm_at: float | None = None

    def __init__(
        self,
        settings: Settings,
        record: InstanceRecord,
        status: DataStatus,
        last_good: LastGood,
        revision: int,
    ) -> None:
        self.settings = settings
        self.record = record
        self.revision = revision  # of its owner record, on which every commit is conditional
        self.status = self.recorded_status = status
        self.last_good = last_good
        self.recorded_last_good: LastGood | None = last_good  # None: unknown
        # Whatever has been answered is in the store once that has this position.
        self.acknowledged = 0 if status.confirmed_epoch == status.epoch else 1

    def clone(self) -> "InstanceState":
        clone = object.__new__(InstanceState)
        clone.__dict__ = self.__dict__.copy()
        return clone

    @property
    def is_safe(self) -> bool:
        """Whether the store and the catalog alone could rebuild the local copy."""
        return (
            self.copy in (Copy.SOUND, Copy.ABSENT)
            and self.stored == self.local
            and self.status is self.recorded_status
        )

    @property
    def is_responsible(self) -> bool:
        return self.ownership in _RESPONSIBLE

    @property
    def closed_by(self) -> Ending | None:
        """Why it takes no new work."""
        return _CLOSED_BY.get(self.ownership, Ending.SHUTDOWN if self.is_shutting_down else None)

    @property
    def is_down(self) -> bool:
        return self.process in _DOWN

    @property
    def is_asleep(self) -> bool:
        """Whether it is in no awake period. A suspended process may exist, or be ending."""
        return self.woken_by is None

    @property
    def may_wake(self) -> bool:
        return self.spec is not None and (self.is_down or self.process is State.SUSPENDED)

    @property
    def shown(self) -> State:
        """The state that members see."""
        return State.ASLEEP if self.is_asleep and not self.is_down else self.process

    @property
    def has_processes(self) -> bool:
        starting = self.start is not None and self.start.process is not None
        is_migrating = isinstance(self.launch, m.Migrate)
        others = self.suspended or self.draining or self.ending
        return bool(self.serving or others or starting or is_migrating)

    @property
    def is_idle(self) -> bool:
        """Whether it has no process and no work under way."""
        return self.is_down and not (self.job or self.capture or self.transfer or self.commit)

    @property
    def has_finished(self) -> bool:
        """In a shutdown: whether it has saved its data, or has given up."""
        return self.is_idle and not (self.awaits_survey and self.is_responsible)

    @property
    def may_seal(self) -> bool:
        """Whether the files are as the app meant to leave them. A fenced box's apps are killed."""
        is_fenced = self.ownership is Ownership.FENCED
        return self.stopped_cleanly and not (self.is_migrating or is_fenced)

    def asked(self, kind: type[R]) -> list[R]:
        requests = self.requests
        return [request for request in requests if isinstance(request, kind)] if requests else []

    @property
    def has_open_tick(self) -> bool:
        """Commands count as ticks: neither is cut for a deploy, a restore or a move."""
        return any(entry.is_granted for entry in self.asked(m.Enter))

    @property
    def is_static(self) -> bool:
        """Whether what should run is a static site, which needs no process."""
        return self.spec is not None and self.spec.is_static

    @property
    def is_outdated(self) -> bool:
        serving, spec = self.serving, self.spec
        return bool(serving and spec and not serving.spec.runs_like(spec))

    @property
    def fallback(self) -> RunSpec | None:
        """What it ran before the change to `wanted`, if it has yet to make that change."""
        assert self.declared is not None
        assert self.wanted is not None
        proven, served, wanted = self.last_good.release, self.last_served, self.wanted
        setback = self.last_good.setback
        if served and setback and setback.holds(wanted.signature, served.signature):
            return served
        if proven and proven.id != wanted.app.release_id:
            return self.declared.with_release(proven)
        return served if served and not served.runs_like(wanted) else None

    @property
    def is_set_back(self) -> bool:
        """Whether `wanted` has failed here, so that it runs the fallback instead."""
        setback, wanted = self.last_good.setback, self.wanted
        return bool(setback and wanted and setback.signature == wanted.signature and self.fallback)

    @property
    def current_failure(self) -> Failure | None:
        """A failure of what should run now, and not of something that has been replaced."""
        failure, spec = self.failure, self.spec
        return failure if failure and spec and failure.spec.runs_like(spec) else None

    @property
    def trouble(self) -> Failure | None:
        """The failure that a member should be shown."""
        setback = self.last_good.setback
        if self.current_failure or not (setback and self.wanted):
            return self.current_failure
        return Failure(self.wanted, setback.reason, setback.output, retry_at=0, crash=False)

    def migrations_for(self, spec: RunSpec) -> list[Release]:
        return spec.migrations_after(self.migrated)

    def must_run_alone(self, spec: RunSpec) -> bool:
        return spec.app.swap == "hold" or bool(self.migrations_for(spec))

    @property
    def is_about_to_open(self) -> bool:
        start = self.start
        return bool(start and start.is_alone and start.stage in (Stage.CLEARING, Stage.PREPARING))

    @property
    def is_opening(self) -> bool:
        start = self.start
        return bool(start and start.stage is Stage.OPENING and self.copy is not Copy.IN_USE)

    @property
    def is_copy_known(self) -> bool:
        return not (self.copy is Copy.UNCHECKED or self.job or self.is_staged)

    @property
    def is_copy_awaited(self) -> bool:
        """Whether a start, a restore or an import waits for a copy that is at rest."""
        is_replaced = self.requests and self.copy is not Copy.IN_USE and self.replacement
        return self.is_opening or bool(is_replaced)

    @property
    def is_searched(self) -> bool:
        return not (self.status.unsearched or self.recorded_status.unsearched)

    @property
    def replacement(self) -> m.Replace | None:
        """The restore or import whose turn it is."""
        return next((one for one in self.asked(m.Replace) if not one.installed), None)

    @property
    def occasion_for_start(self) -> Occasion | None:
        """The snapshot that the start waits for, because a new release will get the data."""
        start = self.start
        if start is None or start.has_saved:
            return None
        migrates = bool(self.migrations_for(start.spec))
        is_new = self.version not in (None, start.spec.version)
        # Retries come every minute, and must not push out the deliberate snapshots.
        if start.stage is Stage.SAVING and is_new and not migrates:
            return Occasion.ONLINE if start.is_retry else Occasion.BEFORE_RELEASE
        if not self.is_opening or self.replacement:
            return None
        if migrates and not start.is_retry and self.version != start.spec.version:
            return Occasion.BEFORE_MIGRATION
        if (migrates or is_new) and self.captured < self.local:
            return Occasion.PARK if migrates or start.is_retry else Occasion.BEFORE_RELEASE
        return None

    @property
    def next_number(self) -> int:
        replica, newest = self.status.replica, self.capture or self.outbox
        numbers = self.status.number, self.last_number, newest.number if newest else 0
        return max(*numbers, replica.after if replica else 0) + 1

    def is_in_store(self, snapshot: Snapshot | None) -> bool:
        return snapshot is None or self.recorded_status.number >= snapshot.number

    @property
    def stored_snapshot(self) -> Snapshot | None:
        return Snapshot.named(self.status.stored)

    @property
    def unsent(self) -> Snapshot | None:
        """The snapshot that waits for the store."""
        outbox = self.outbox
        return outbox if outbox and outbox.name != self.status.stored else None

    @property
    def is_logged(self) -> bool:
        """Whether each write is to be reported to the machine, and put in the log."""
        return self.copy is Copy.IN_USE and self.replicates

    @property
    def replicates(self) -> bool:
        return self.settings.keeps_log and (self.spec is None or self.spec.app.replicate)

    @property
    def confirms(self) -> bool:
        """Whether responses are meant to wait for the store."""
        choice = self.spec.app.confirm_writes if self.spec else None
        return self.replicates and (self.settings.is_store_remote if choice is None else choice)

    @property
    def holds_responses(self) -> bool:
        """Whether a response that is ready now must first ask for a Flush."""
        if self.passes or self.copy is not Copy.IN_USE:
            return False
        return self.written > self.logged or not self.replicates

    @property
    def is_confirmed(self) -> bool:
        """Whether nothing that was acknowledged would be lost with this box's disk."""
        return not self.passes and max(self.logged, self.stored) >= self.acknowledged

    @property
    def is_behind(self) -> bool:
        """Whether acknowledged writes could be lost, though the store would outlive the disk."""
        return not self.is_confirmed and (self.settings.is_store_remote or self.confirms)

    @property
    def behind_since(self) -> float | None:
        """In UTC, the oldest snapshot or noticed write that the store does not have."""
        return min(filter(None, [self.unsent_since, self.written_at]), default=None)

    @property
    def fault(self) -> str | None:
        """Why the last check found that the local copy cannot be used."""
        return self.finding.fault if self.finding else None

    @property
    def problem(self) -> str | None:
        """What a member should know about the data: why it cannot be saved, or what is damaged."""
        if self.fault:
            return f"{self.fault}; the next wake restores the newest good snapshot"
        if retry := self.job_retry or self.commit_retry:
            is_fetch = retry is self.job_retry and self.status.dropped
            return f"its data could not be {'fetched' if is_fetch else 'saved'}: {retry.error}"
        if (retry := self.transfer_retry) and not isinstance(retry.error, StoreDown):
            return f"its snapshot could not be uploaded: {retry.error}"
        if (retry := self.append_retry) and not isinstance(retry.error, StoreDown):
            return f"its writes are not reaching the store: {retry.error}"
        return self.damage


def check(state: InstanceState) -> None:
    """Raise AssertionError if an invariant is broken. This runs after every step."""
    s = state
    is_at_rest = s.copy is not Copy.IN_USE
    captures_at_rest = s.capture is not None and s.capture.at_rest is not None
    has_left = s.ownership in (Ownership.RELEASING, Ownership.RELEASED)
    if (s.serving is not None) != (s.process is State.AWAKE):
        broken = "a process serves exactly while the instance is awake"
    elif s.is_down and (s.start or s.launch or s.append or not is_at_rest):
        broken = "nothing of a sleeper runs"
    elif is_at_rest and s.has_processes:
        broken = "a process runs only on a copy that was opened for it"
    elif (s.serving or s.suspended) and (s.is_migrating or s.is_staged):
        broken = "data that may yet be undone is never served"
    elif captures_at_rest and (s.job or not is_at_rest):
        broken = "a capture at rest has the copy to itself"
    elif s.append and s.is_migrating:
        broken = "data that may yet be undone is never logged"
    elif not s.stored <= s.captured <= s.local:
        broken = "the positions are in order"
    elif has_left and not (s.is_down and s.is_safe):
        broken = "an instance is released only when it is stopped and safe"
    elif s.status.epoch < s.recorded_status.epoch:
        broken = "the epoch never falls"
    else:
        return
    raise AssertionError(f"broken invariant: {broken}")
