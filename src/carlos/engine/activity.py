"""Tracks what an instance is busy with, for the sleep rule, the meter and the journal."""

from typing import NamedTuple

from carlos.base.clock import Clock
from carlos.db.journal.journal import EventKind, Journal
from carlos.db.meter.meter import UsageCounter
from carlos.model import usage
from carlos.model.lifecycle import TICK, VISITOR, Cause, Door
from carlos.model.records import InstanceRecord

_JOIN_WITHIN = 1.0  # a shorter lull does not end a span, so a busy app writes few events
_KEPT_CHARACTERS = 200


class Visit(NamedTuple):
    at: float
    path: str
    user_agent: str


def path_of(target: bytes) -> str:
    """The path of a request's target. The query is left out, as it may hold a secret."""
    return target.partition(b"?")[0][:_KEPT_CHARACTERS].decode(errors="replace")


class Visits:
    """The times in which visitors were being served, gathered into spans for the journal."""

    __slots__ = (
        "_began",
        "_busy",
        "_clock",
        "_count",
        "_journal",
        "_last",
        "_marked",
        "_record",
        "open",
    )

    def __init__(self, record: InstanceRecord, journal: Journal, clock: Clock) -> None:
        self._record = record
        self._journal = journal
        self._clock = clock
        self.open = 0
        self._began: float | None = None
        self._marked = 0.0  # `_busy` is counted up to here
        self._busy = 0.0
        self._count = 0
        self._last: tuple[float, tuple[bytes, bytes]] | None = None

    @property
    def last_at(self) -> float | None:
        """When a visit last began or ended."""
        return self._last[0] if self._last else None

    @property
    def last(self) -> Visit | None:
        """The visit that last counted, at its time in UTC."""
        if self._last is None:
            return None
        at, (target, user_agent) = self._last
        return Visit(
            self._clock.utc() - (self._clock.monotonic() - at),
            path_of(target),
            user_agent[:_KEPT_CHARACTERS].decode(errors="replace"),
        )

    def begin(self, now: float, visit: tuple[bytes, bytes]) -> None:
        if not self.open:
            if now - self._marked > _JOIN_WITHIN:
                self.flush(now)
            if self._began is None:
                self._began = now
            self._marked = now
        self.open += 1
        self._count += 1
        self._last = now, visit

    def end(self, now: float, visit: tuple[bytes, bytes]) -> None:
        self.open -= 1
        self._busy += now - self._marked
        self._marked = now
        self._last = now, visit

    def flush_if_older(self, now: float, age: float) -> None:
        if self._began is not None and now - self._began >= age:
            self.flush(now)

    def flush(self, now: float) -> None:
        """Write the span so far. Visits that are still open carry on in a new one."""
        if self._began is None or (last := self.last) is None:
            return
        if self.open:
            self._busy += now - self._marked
            self._marked = now
        self._journal.record(
            self._record,
            EventKind.VISITS,
            ago=now - self._began,
            seconds=self._marked - self._began,
            busy_seconds=self._busy,
            requests=self._count,
            path=last.path,
            user_agent=last.user_agent,
        )
        self._began = now if self.open else None
        self._busy = 0.0
        self._count = 0


class Activity:
    """An instance's open work and idle time. Times are on the monotonic clock."""

    in_flight = 0  # including requests that wait for a wake
    last_active = 0.0
    is_awake = False
    hibernates = True
    counter: UsageCounter | None = None  # from the start of a wake until no process is left
    idle_cause = usage.COMMAND  # what keeps it awake while nothing is open
    tick_is_near = False  # at the last sweep, a tick was due within the window
    held_for: str | None = None  # the timer for which the guard holds it
    holds: tuple[str, ...] = ()  # the names of those that are open
    _ticks = 0
    _commands = 0

    def __init__(self, visits: Visits) -> None:
        self.visits = visits

    def begin(self, door: Door, now: float, visit: tuple[bytes, bytes]) -> None:
        self.in_flight += door.counts
        if door is VISITOR:
            self.visits.begin(now, visit)
        else:
            self._count(door, 1)
        if self.visits.open <= 1:
            self.tell_meter(now)

    def end(self, door: Door, now: float, visit: tuple[bytes, bytes], sent: int) -> None:
        self.in_flight -= door.counts
        if door.stamps:
            self.last_active, self.idle_cause = now, usage.VISIT_WINDOW
            self.visits.end(now, visit)
            if counter := self.counter:
                counter.requests += 1
                counter.egress += sent
        else:
            self._count(door, -1)
        if not self.visits.open:
            self.tell_meter(now)

    def tell_meter(self, now: float) -> None:
        """Tell the meter why the instance is awake. A start or a stop keeps the last cause."""
        if self.counter is None or not self.is_awake:
            return
        if self.visits.open:
            cause = usage.VISITOR
        elif self._ticks or self._commands:
            cause = usage.TICK if self._ticks else usage.COMMAND
        elif self.holds:
            cause = usage.HOLD
        else:
            cause = self.idle_cause if self.hibernates else usage.ALWAYS_ON
        self.counter.switch(cause, now)

    def _count(self, door: Door, change: int) -> None:
        if door is TICK:
            self._ticks += change
        elif door.wakes_as is Cause.COMMAND:
            self._commands += change
