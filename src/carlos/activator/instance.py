"""One instance as the box holds it in memory."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from carlos.activator.visits import Visits
from carlos.activator.worker import Worker
from carlos.core import usage
from carlos.core.blueprint import Blueprint
from carlos.core.durations import back_off
from carlos.core.lifecycle import TICK, TRANSITIONS, Cause, State, Step, can
from carlos.core.records import InstanceRecord, Standing
from carlos.core.screen import Screen, screen_for
from carlos.core.sleep import Facts, NextTimer
from carlos.meter import Tally


@dataclass(frozen=True)
class Failure:
    blueprint: Blueprint
    reason: str
    output: str
    retry_at: float
    crash: bool  # it had been ready, so a request may start it again without waiting

    def __str__(self) -> str:
        if not self.output:
            return self.reason
        return f"{self.reason} (last output: {self.output.splitlines()[-1][:200]})"


@dataclass(frozen=True)
class Period:
    """From the start of a wake until no process is left."""

    cause: Cause
    detail: str
    began: float


@dataclass(frozen=True)
class Trial:
    """A change that one instance runs first. It is committed once that instance has answered."""

    change: Callable[[Blueprint], Blueprint]
    commit: Callable[[], Awaitable[object]]

    def is_in(self, blueprint: Blueprint) -> bool:
        return self.change(blueprint).runs_like(blueprint)


class Instance:
    """Times here are on the monotonic clock."""

    def __init__(self, blueprint: Blueprint, standing: Standing, visits: Visits) -> None:
        self.declared = blueprint
        self.trial: Trial | None = None
        self.blueprint = blueprint  # what should run now; see `aim`
        self.standing = standing
        self.last_served: Blueprint | None = None  # in this awake period
        self.screen: Screen | None = None
        self.booting: Blueprint | None = None
        self.visits = visits
        self.state = State.ASLEEP
        self.closed = False  # for good: the box is shutting down or the instance was deleted

        self.serving: Worker | None = None  # the one that takes new work; set only while AWAKE
        self.workers: set[Worker] = set()  # also those starting, or finishing their work
        self.transition: asyncio.Task[None] | None = None

        self.in_flight = 0  # held ones too
        self.held_visitors = 0
        self.ticks_wait = 0  # how many are waiting for a moment with no tick open
        self.last_active = 0.0
        self.woken_by: Cause | None = None
        self.period: Period | None = None
        self.tick_is_near = False  # so the guard holds it, or will; as of the last sweep
        self.held_for: str | None = None
        self.tally: Tally | None = None  # for as long as there is a period
        self.idle_cause = usage.COMMAND  # what keeps it awake while nothing is open

        self.failure: Failure | None = None
        self.failures_in_a_row = 0
        self.failed_overlap: str | None = None  # a signature
        self._changed: asyncio.Event | None = None  # only while somebody waits

    @property
    def record(self) -> InstanceRecord:
        return self.declared.instance

    @property
    def wanted(self) -> Blueprint:
        return self.trial.change(self.declared) if self.trial else self.declared

    @property
    def fallback(self) -> Blueprint | None:
        """What it ran before the change to `wanted`, if it has yet to make that change."""
        proven, served, wanted = self.standing.release, self.last_served, self.wanted
        setback = self.standing.setback
        if served and setback and setback.holds(wanted.signature, served.signature):
            return served
        if proven and proven.id != wanted.app.release_id:
            return self.declared.with_release(proven)
        return served if served and not served.runs_like(wanted) else None

    @property
    def is_set_back(self) -> bool:
        setback = self.standing.setback
        return bool(setback and setback.signature == self.wanted.signature and self.fallback)

    def aim(self) -> None:
        self.blueprint = (self.is_set_back and self.fallback) or self.wanted
        app = self.declared.app
        self.screen = screen_for(tuple(app.block), tuple(app.passive))

    @property
    def is_down(self) -> bool:
        return can(self.state, Step.WAKE)

    @property
    def is_awaited(self) -> bool:
        """A person is waiting for its wake."""
        return self.held_visitors > 0 or self.woken_by is Cause.COMMAND

    @property
    def has_open_work(self) -> bool:
        return any(worker.is_busy for worker in self.workers)

    @property
    def has_open_tick(self) -> bool:
        return any(stay.door.outlasts_release for w in self.workers for stay in w.stays)

    @property
    def is_outdated(self) -> bool:
        return self.serving is not None and not self.serving.blueprint.runs_like(self.blueprint)

    @property
    def current_failure(self) -> Failure | None:
        """A failure of what should run now, rather than of something since replaced."""
        failure = self.failure
        return failure if failure and failure.blueprint.runs_like(self.blueprint) else None

    @property
    def trouble(self) -> Failure | None:
        """What a member should be shown."""
        if self.current_failure or not (setback := self.standing.setback):
            return self.current_failure
        return Failure(self.wanted, setback.reason, setback.output, retry_at=0, crash=False)

    def retry_in(self, now: float) -> float:
        failure = self.current_failure
        return max(0.0, failure.retry_at - now) if failure else 0.0

    def facts(self, now: float, timer: NextTimer | None) -> Facts:
        return Facts(self.in_flight, now - self.last_active, timer, self.record.hibernate)

    def reckon(self, now: float) -> None:
        """Tell the meter why it is awake from now on. A start or a stop keeps the last cause."""
        if self.tally is None or self.state is not State.AWAKE:
            return
        if self.visits.open:
            cause = usage.VISITOR
        elif doors := [s.door for w in self.workers for s in w.stays if s.door.outlasts_release]:
            cause = usage.TICK if TICK in doors else usage.COMMAND
        else:
            cause = self.idle_cause if self.record.hibernate else usage.ALWAYS_ON
        self.tally.switch(cause, now)

    def fail(
        self, blueprint: Blueprint, reason: str, output: str, now: float, *, crash: bool
    ) -> None:
        if self.failure and not self.failure.blueprint.runs_like(blueprint):
            self.failures_in_a_row = 0
        self.failures_in_a_row += 1
        retry_at = now + back_off(self.failures_in_a_row)
        self.failure = Failure(blueprint, reason, output, retry_at, crash)
        self.announce()

    @contextmanager
    def admitting_no_tick(self) -> Iterator[None]:
        """Or ticks that overlap could put off a stop for ever."""
        self.ticks_wait += 1
        try:
            yield
        finally:
            self.ticks_wait -= 1
            self.announce()

    def take(self, step: Step) -> None:
        self.state = TRANSITIONS[self.state, step]
        self.announce()

    def announce(self) -> None:
        if changed := self._changed:
            self._changed = None
            changed.set()

    async def changed(self) -> None:
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()
