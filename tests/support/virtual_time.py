"""An event loop whose clock jumps to the next timer, so that a day takes a moment."""

import asyncio
import selectors


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0
    jumps = 0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task waits, and none for a time"
        self.now += timeout
        self.jumps += timeout > 0
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumping = _JumpingSelector()
        super().__init__(self._jumping)

    def time(self):
        return self._jumping.now

    @property
    def stops(self):
        """At how many instants something has run."""
        return self._jumping.jumps

    def run_in_executor(self, executor, function, *arguments):
        """Threads would let time jump past their work. The result still arrives a turn later."""
        future = self.create_future()
        try:
            settle, outcome = future.set_result, function(*arguments)
        except Exception as error:
            settle, outcome = future.set_exception, error
        self.call_soon(lambda: future.cancelled() or settle(outcome))
        return future
