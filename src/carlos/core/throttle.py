"""Slows the answers to a client that keeps failing. Its good requests are never held up."""

from carlos.core.durations import MINUTE

FREE_FAILURES = 5
LONGEST_PAUSE = 2.0  # short of any client's timeout, so that it still learns of its 401
FORGOTTEN_AFTER = 10 * MINUTE
_MOST_CLIENTS = 10_000


class Throttle:
    def __init__(self) -> None:
        self._failures: dict[str, tuple[int, float]] = {}  # the least recent first

    def pause_after_failure(self, client: str, now: float) -> float:
        count, last = self._failures.pop(client, (0, now))
        count = count + 1 if now - last < FORGOTTEN_AFTER else 1
        if len(self._failures) >= _MOST_CLIENTS:
            del self._failures[next(iter(self._failures))]
        self._failures[client] = count, now
        excess = count - FREE_FAILURES
        return min(LONGEST_PAUSE, 0.125 * 2.0 ** min(excess, 10)) if excess > 0 else 0
