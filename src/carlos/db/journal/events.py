"""The journal's events, and the line that the box's log shows for each."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from carlos.db.journal.app_log import Entry

# As the `news` of an event, this is passed on to its app's webhook.
DATA_RESTORED = "data restored"


class EventKind(StrEnum):
    WOKE = "woke"  # an awake period begins
    READY = "ready"
    VISITS = "visits"  # visitors were being served for `seconds` from `at`
    TICK = "tick"  # `at` is when the delivery began
    HELD = "held"  # from `at`, only the guard keeps the instance awake
    SWAPPED = "swapped"
    MIGRATING = "migrating"
    RAN = "ran"  # a one-off command has ended
    SAVED = "saved"  # a snapshot has reached the store
    DATA = "data"  # anything else that went well with the data
    TROUBLE = "trouble"
    SLEPT = "slept"  # the period ends: no process is left


_LINES = {
    EventKind.WOKE: "waking ({cause}): {detail}",
    EventKind.READY: "awake on {version} after {seconds:.3f}s",
    EventKind.TICK: "tick {name}: {status} ({detail}) in {seconds:.3f}s",
    EventKind.HELD: "idle, held awake for the tick of {timer}",
    EventKind.SWAPPED: "now on {version}",
    EventKind.MIGRATING: "running the release: line of {version}",
    EventKind.RAN: "run: {program} {ending}",
    EventKind.SAVED: "saved snapshot {number} ({occasion})",
    EventKind.DATA: "{message}",
    EventKind.TROUBLE: "{message}",
    EventKind.SLEPT: "asleep ({ending})",
}


@dataclass(frozen=True, slots=True)
class Event:
    at: float
    instance_id: str
    host: str
    kind: str
    data: dict[str, Any]

    def in_words(self) -> str | None:
        line = _LINES.get(EventKind(self.kind))
        return line and line.format_map(self.data) + ", warm" * (self.data.get("start") == "warm")

    def as_entry(self) -> Entry:
        return Entry(self.at, self.host, "box", self.in_words() or self.kind)
