"""One timer on one instance, and every step it can take.

- At most one occurrence is pending. It keeps its `at` through retries and a crash of the box.
- A schedule's occurrences have strictly rising `at`.
- Whatever comes due while one is pending waits behind it, and only the latest of those fires.

A `Timer` is also the status object that the box publishes.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple, Self

from carlos.model.records import OneShot, Record, Schedule
from carlos.model.schedules import holds_awake
from carlos.model.times import HOUR, MINUTE

RETRY_WAITS = (1 * MINUTE, 2 * MINUTE, 4 * MINUTE, 8 * MINUTE)
# As in Debian cron, a smaller step back is waited out, so that nothing fires twice.
CLOCK_CORRECTION = 3 * HOUR

Kind = Literal["schedule", "once"]


class Status(StrEnum):
    OK = "ok"
    REFUSED = "app refused"
    RETRYING = "retrying"
    FAILED = "failed"


class TimerKey(NamedTuple):
    instance_id: str
    kind: Kind
    name: str


@dataclass(frozen=True)
class Outcome:
    """How a delivery ended."""

    code: int | None  # the answer's status or a command's; None if there never was one
    detail: str = ""
    output: str | None = None  # the end of a command's, and None for a request


class Occurrence(Record):
    at: int
    path: str
    skipped: int = 0
    failures: int = 0
    due_at: float
    in_delivery: bool = True


class Timer(Record):
    instance_id: str
    host: str
    name: str
    schedule: Schedule | None = None
    once: OneShot | None = None

    next_at: float | None = None
    run_requested_at: float | None = None
    pending: Occurrence | None = None
    latest_occurrence: int = 0

    last_at: float | None = None
    last_status: str | None = None
    last_code: int | None = None
    last_detail: str = ""
    last_skipped: int = 0
    holds_awake: bool = False

    @property
    def kind(self) -> Kind:
        return "schedule" if self.schedule else "once"

    @property
    def key(self) -> TimerKey:
        return TimerKey(self.instance_id, self.kind, self.name)

    @property
    def path(self) -> str:
        declared = self.schedule or self.once
        assert declared is not None
        return declared.path

    @property
    def due_at(self) -> float | None:
        """When the runner next has work. None once a one-shot is spent."""
        if self.pending:
            return self.pending.due_at
        times = (self.next_at, self.run_requested_at)
        return min((time for time in times if time is not None), default=None)

    def declared(self, schedule: Schedule, window: float, now: float) -> Self:
        """The timer with a newly declared schedule. Only a new rhythm moves its next time."""
        rhythm = schedule.rhythm(self.host)
        same_rhythm = self.schedule is not None and self.schedule.rhythm(self.host) == rhythm
        return self.but(
            schedule=schedule,
            next_at=self.next_at if same_rhythm else rhythm.next_after(now),
            pending=self.pending and self.pending.but(path=schedule.path),
            holds_awake=holds_awake(rhythm, window, now),
        ).re_anchored(now)

    def re_anchored(self, now: float) -> Self:
        """Forget times that were reckoned from a clock which has since been corrected."""
        next_at, pending = self.next_at, self.pending
        if self.schedule and next_at and next_at > now + CLOCK_CORRECTION:
            natural = self.schedule.rhythm(self.host).next_after(now) or next_at
            next_at = natural if next_at > natural + CLOCK_CORRECTION else next_at
        if pending and pending.due_at > now + CLOCK_CORRECTION:
            pending = pending.but(due_at=now)
        return self.but(next_at=next_at, pending=pending)

    def set_once(self, once: OneShot) -> Self:
        """Replace a one-shot. An open delivery finishes first; one awaiting a retry is dropped."""
        if self.once and self.once.id == once.id:
            return self
        pending = self.pending if self.pending and self.pending.in_delivery else None
        return self.but(once=once, next_at=once.at, pending=pending)

    def run_requested(self, now: float) -> Self:
        """Make the timer due now. A pending occurrence goes first, as an extra attempt."""
        pending = self.pending
        if pending and pending.due_at > now:
            pending = pending.but(due_at=now, failures=max(pending.failures - 1, 0))
        return self.but(run_requested_at=now, pending=pending)

    def claimed(self, now: float) -> Self:
        """Begin a delivery: of the pending occurrence if there is one, else of the latest due."""
        if self.pending:
            return self.but(pending=self.pending.but(in_delivery=True))
        at, skipped, next_at = self._latest_due(now)
        return self.but(
            pending=Occurrence(at=at, path=self.path, skipped=skipped, due_at=now),
            latest_occurrence=at,
            next_at=next_at,
            run_requested_at=None,
        )

    def delivered(self, outcome: Outcome, started_at: float, now: float) -> Self:
        assert self.pending is not None
        status = status_of(self.pending, outcome)
        retry = None
        if status is Status.RETRYING:
            retry = self.pending.but(
                failures=self.pending.failures + 1,
                due_at=now + RETRY_WAITS[self.pending.failures],
                in_delivery=False,
            )
        return self.but(
            pending=retry,
            last_at=started_at,
            last_status=status.value,
            last_code=outcome.code,
            last_detail=outcome.detail,
            last_skipped=self.pending.skipped,
        )

    def _latest_due(self, now: float) -> tuple[int, int, float | None]:
        """The instant to fire for, how many occurrences that skips, and the time after it."""
        assert self.next_at is not None
        if self.schedule is None:
            return int(self.next_at), 0, None
        if self.next_at > now:  # a manual run, which leaves the rhythm alone
            return max(int(now), self.latest_occurrence + 1), 0, self.next_at
        rhythm = self.schedule.rhythm(self.host)
        at, skipped = rhythm.catch_up(int(self.next_at), now)
        return max(at, self.latest_occurrence + 1), skipped, rhythm.next_after(now)


def status_of(occurrence: Occurrence, outcome: Outcome) -> Status:
    if outcome.output is not None:
        if outcome.code == 0:
            return Status.OK
    elif outcome.code is not None and outcome.code < 500:
        return Status.OK if 200 <= outcome.code < 300 else Status.REFUSED
    return Status.RETRYING if occurrence.failures < len(RETRY_WAITS) else Status.FAILED
