"""The causes of awake time. Each second that an instance is awake has exactly one."""

from carlos.model.lifecycle import Cause

VISITOR = "visitor"
VISIT_WINDOW = "window after a visit"
TICK = "tick"
TICK_WINDOW = "window after a tick's wake"
NEXT_DUE = "next-due wake"
HOLD = "hold"
COMMAND = "deploy or command"
ALWAYS_ON = "always on"
GUARD = "guard"  # stored with its timer's name
CAUSES = (VISITOR, VISIT_WINDOW, TICK, TICK_WINDOW, GUARD, NEXT_DUE, HOLD, COMMAND, ALWAYS_ON)

# For each kind of wake: the cause while it starts, and that of the window which follows.
OF_WAKE = {
    Cause.VISITOR: (VISITOR, VISIT_WINDOW),
    Cause.TICK: (TICK, TICK_WINDOW),
    Cause.NEXT_DUE: (NEXT_DUE, NEXT_DUE),
    Cause.COMMAND: (COMMAND, COMMAND),
    Cause.ALWAYS_ON: (ALWAYS_ON, ALWAYS_ON),
}


def guard_for(timer: str) -> str:
    return f"{GUARD} for {timer}"


def without_timer(cause: str) -> str:
    return GUARD if cause.startswith(GUARD) else cause
