"""The states that members see, what wakes and stops an instance, and the doors into it."""

from dataclasses import dataclass
from enum import StrEnum


class State(StrEnum):
    ASLEEP = "asleep"
    WAKING = "waking"
    AWAKE = "awake"
    STOPPING = "stopping"
    FAILED = "failed"
    SUSPENDED = "suspended"  # members see it as asleep


class Cause(StrEnum):
    """What woke an instance."""

    VISITOR = "visitor"
    TICK = "tick"
    NEXT_DUE = "next-due"
    COMMAND = "command"
    ALWAYS_ON = "always on"


class Ending(StrEnum):
    """What ended an awake period."""

    IDLE = "idle"
    MAX_AWAKE = "early, for --max-awake"
    LOW_MEMORY = "early, for memory"
    CRASH = "crash"
    FAILED_START = "failed start"
    SHUTDOWN = "shutdown"
    DELETED = "deleted"
    COMMAND = "command"
    DEBUGGED = "after a command without the app"
    MOVED = "moved"
    BOX_LOST = "box lost"


EARLY = (Ending.MAX_AWAKE, Ending.LOW_MEMORY)


@dataclass(frozen=True, eq=False)
class Door:
    """One kind of work that enters an instance, and how the sleep rule treats it."""

    wakes_as: Cause | None  # None: it does not wake a sleeper
    counts: bool  # it counts as in flight, which forbids a sleep
    stamps: bool  # its end starts a new window
    outlasts_release: bool  # a replaced process waits for it however long it takes


VISITOR = Door(Cause.VISITOR, counts=True, stamps=True, outlasts_release=False)
TICK = Door(Cause.TICK, counts=True, stamps=False, outlasts_release=True)
SIDECAR = Door(None, counts=False, stamps=False, outlasts_release=False)
PASSIVE = Door(None, counts=False, stamps=False, outlasts_release=False)
COMMAND = Door(Cause.COMMAND, counts=True, stamps=False, outlasts_release=True)
HOLD = Door(None, counts=True, stamps=False, outlasts_release=False)
# A command that does not need the app. If that is not serving, it is not started.
DEBUG = Door(Cause.COMMAND, counts=True, stamps=False, outlasts_release=True)

# How the request log marks a request: as a visit, as one that woke the instance, or as neither.
VISITED, WOKE, UNCOUNTED = b"v", b"w", b"-"
