"""The two clocks. Waiting goes through the event loop, whose time tests replace as well."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Clock:
    monotonic: Callable[[], float] = time.monotonic  # for idleness
    utc: Callable[[], float] = time.time  # for schedules and the journal
