"""Counts what an instance uses in one awake period. Times are on the monotonic clock."""

from collections.abc import Iterator
from dataclasses import dataclass

from carlos.model.records import InstanceRecord

# A cause is stored under its own name, and none of those starts with this.
COUNT = "#"
WAKES, REQUESTS, EGRESS = "#wakes", "#requests", "#egress"
EARLY_SLEEPS = "#early"
MEMORY, STORAGE = "#memory", "#storage"  # in byte-seconds


@dataclass(slots=True)
class Span:
    began: float
    ended: float
    amount: float


class UsageCounter:
    __slots__ = ("_cause", "_drained", "_since", "_spans", "egress", "memory", "record", "requests")

    def __init__(self, record: InstanceRecord, cause: str, now: float) -> None:
        self.record = record
        self.requests = self.egress = 0
        self.memory = 0  # in bytes, as last measured
        self._cause = cause
        self._since = self._drained = now
        self._spans = {WAKES: Span(now, now, 1)}

    def switch(self, cause: str, now: float) -> None:
        """Begin a new cause. The time since the last switch counts for the old one."""
        if span := self._spans.get(self._cause):
            span.ended = now
            span.amount += now - self._since
        else:
            self._spans[self._cause] = Span(self._since, now, now - self._since)
        self._cause, self._since = cause, now

    def count(self, measure: str, now: float) -> None:
        self._spans[measure] = Span(now, now, 1)

    def drain(self, now: float) -> Iterator[tuple[str, Span]]:
        """Take out all that has been counted since the last call."""
        self.switch(self._cause, now)
        spans, self._spans = self._spans, {}
        spans[REQUESTS] = Span(self._drained, now, self.requests)
        spans[EGRESS] = Span(self._drained, now, self.egress)
        spans[MEMORY] = Span(self._drained, now, self.memory * (now - self._drained))
        self.requests, self.egress, self._drained = 0, 0, now
        return ((measure, span) for measure, span in spans.items() if span.amount)
