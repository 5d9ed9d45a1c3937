"""What happened to each instance: the box's events, and the app's output."""

from carlos.journal.audit import Act, Audit
from carlos.journal.events import DATA_RESTORED, Event, EventKind
from carlos.journal.journal import Journal
from carlos.journal.logbook import Entry, Logbook, matching_lines, mentions, read_output

__all__ = [
    "DATA_RESTORED",
    "Act",
    "Audit",
    "Entry",
    "Event",
    "EventKind",
    "Journal",
    "Logbook",
    "matching_lines",
    "mentions",
    "read_output",
]
