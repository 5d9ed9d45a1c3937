"""What happened to each instance, as one stream of events."""

from carlos.journal.events import Event, EventKind
from carlos.journal.journal import Journal

__all__ = ["Event", "EventKind", "Journal"]
