"""Delivers ticks: waits for the earliest timer, and gives each delivery a task of its own."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from carlos import __version__
from carlos.base.clock import Clock
from carlos.base.http.messages import UpstreamError
from carlos.base.process.interface import StartFailed
from carlos.base.tasks import Tasks, Wakeup, repeat
from carlos.db.journal.journal import EventKind, Journal
from carlos.db.timers.timers import Timers
from carlos.engine.app_process import OpenRequest
from carlos.engine.instances import Instances
from carlos.engine.scheduled_commands import run_command
from carlos.model.errors import Closed, WakeFailed
from carlos.model.lifecycle import TICK
from carlos.model.timeouts import Timeouts
from carlos.model.timers import CLOCK_CORRECTION, Outcome, Timer, TimerKey, status_of
from carlos.model.times import format_duration


class Runner:
    def __init__(
        self,
        timers: Timers,
        instances: Instances,
        journal: Journal,
        clock: Clock,
        timeouts: Timeouts,
        holds_lease: Callable[[], bool] = lambda: True,
    ) -> None:
        self._timers = timers
        self._instances = instances
        self._journal = journal
        self._clock = clock
        self._timeouts = timeouts
        self._holds_lease = holds_lease
        self._busy: set[TimerKey] = set()
        self._skew = clock.utc() - clock.monotonic()
        self.deliveries = Tasks()
        self.wakeup = Wakeup()

    async def run(self) -> NoReturn:
        await repeat(self.start_due, self.wakeup, "the tick runner")

    async def start_due(self) -> float:
        """Start the deliveries that are due. Returns the seconds until the next one is."""
        skew = self._clock.utc() - self._clock.monotonic()
        if skew < self._skew - CLOCK_CORRECTION:
            await self._timers.re_anchor()
        self._skew = skew
        claimed, next_due_at = await self._timers.claim_due(frozenset(self._busy))
        for timer in claimed:
            self._busy.add(timer.key)
            self.deliveries.spawn(self._deliver(timer), f"the tick {timer.name} of {timer.host}")
        if next_due_at is None:
            return self._timeouts.look_again
        return min(self._timeouts.look_again, next_due_at - self._clock.utc())

    async def _deliver(self, timer: Timer) -> None:
        began, began_at = self._clock.monotonic(), self._clock.utc()
        sent = [began]  # and once more after any wake

        def on_send() -> None:
            self._require_lease()
            sent.append(self._clock.monotonic())

        try:
            self._require_lease()  # a box that was paused may find ticks that are not its own
            outcome = await self._send(timer, on_send)
            self._require_lease()
            ended = self._clock.monotonic()
            self._record(timer, outcome, ended - began, ended - sent[-1])
            await self._timers.finish(timer, outcome, began_at)
        except Closed:
            pass  # it stays pending, for the next box to deliver
        finally:
            rest = sent[-1] + _least_gap(timer) - self._clock.monotonic()
            asyncio.get_running_loop().call_later(max(0, rest), self._free, timer.key)

    def _require_lease(self) -> None:
        if not self._holds_lease():
            raise Closed

    def _free(self, key: TimerKey) -> None:
        self._busy.discard(key)
        self.wakeup.set()

    async def _send(self, timer: Timer, on_send: Callable[[], None]) -> Outcome:
        """Deliver a tick. Raises Closed if the box is giving the instance up."""
        instance, limit = self._instances.find(timer.instance_id), self._timeouts.tick
        is_command = bool(timer.schedule and timer.schedule.command)
        try:
            async with asyncio.timeout(limit) as deadline:
                request = await instance.enter(TICK, timer.name)
                try:
                    on_send()
                    if is_command:  # it keeps the time itself, so that its output is not lost
                        deadline.reschedule(None)
                        runtime = self._instances.effects.runtime
                        outcome = await run_command(runtime, request, timer, limit)
                    else:
                        outcome = await _post(request, timer)
                    if confirmation := request.confirmation():
                        await confirmation
                finally:
                    request.leave()
        except WakeFailed as error:
            return Outcome(None, f"the wake failed: {error}")
        except TimeoutError:
            return Outcome(None, f"no answer in {format_duration(limit)}")
        except UpstreamError as error:
            outcome = Outcome(None, f"the connection broke: {error}")
        except StartFailed as error:
            outcome = Outcome(None, str(error))
        if outcome.code is None and instance.is_closed:
            raise Closed
        return outcome

    def _record(self, timer: Timer, outcome: Outcome, seconds: float, in_handler: float) -> None:
        assert timer.pending is not None
        if instance := self._instances.living.get(timer.instance_id):
            self._journal.record(
                instance.record,
                EventKind.TICK,
                ago=seconds,
                name=timer.name,
                timer_kind=timer.kind,
                occurrence=timer.pending.at,
                attempt=timer.pending.failures + 1,
                skipped=timer.pending.skipped,
                status=status_of(timer.pending, outcome),
                code=outcome.code,
                detail=outcome.detail,
                output=outcome.output,
                seconds=seconds,
                handler_seconds=in_handler,
            )


async def _post(request: OpenRequest, timer: Timer) -> Outcome:
    assert timer.pending is not None
    headers = {
        "X-Carlos-Schedule": timer.name,
        "X-Carlos-Schedule-Kind": timer.kind,
        "X-Carlos-Schedule-At": str(timer.pending.at),
        "User-Agent": f"carlos-schedule/{__version__}",
    }
    reply = await request.app.server.call("POST", timer.pending.path, headers)
    target = reply.headers.get("location") if 300 <= reply.status < 400 else None
    return Outcome(reply.status, f"{reply.status}" + (f" to {target[:200]}" if target else ""))


def _least_gap(timer: Timer) -> float:
    """The least time between two ticks of a timer, which is about a second.

    Without some slack, `--every 1s` would drift off its grid.
    """
    return 0.9 if timer.schedule and timer.schedule.every == 1 else 1.0
