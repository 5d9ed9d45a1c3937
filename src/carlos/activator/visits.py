"""When an instance's visitors were being served, gathered into spans for the journal."""

from typing import NamedTuple

from carlos.core.records import InstanceRecord
from carlos.journal import EventKind, Journal
from carlos.system.clock import Clock

_JOIN_WITHIN = 1.0  # a shorter lull does not end a span, so a busy app writes few events
_KEPT_CHARACTERS = 200


class Visit(NamedTuple):
    at: float
    path: str
    user_agent: str


def path_of(target: bytes) -> str:
    """The query is left out, because it may carry a visitor's secrets."""
    return target.partition(b"?")[0][:_KEPT_CHARACTERS].decode(errors="replace")


class Visits:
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
