"""The driver of one instance: it feeds events to the machine and carries out the effects.

Events go through a mailbox, and a step never awaits, so there is nothing to lock. Each piece of
work is a task that posts exactly one result. A sleeper has no task and no timer.
"""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from carlos.base import progress
from carlos.base.http.messages import UpstreamError
from carlos.base.tasks import finishing, free_frames, mark_heard
from carlos.db.journal.journal import EventKind
from carlos.db.journal.request_log import RequestLog
from carlos.engine.activity import Activity, Visits
from carlos.engine.app_process import AppProcess, OpenRequest
from carlos.engine.write_log import WriteLog
from carlos.model import usage
from carlos.model.errors import CarlosError, Unavailable
from carlos.model.instance import messages as m
from carlos.model.instance.machine import step
from carlos.model.instance.state import Copy, InstanceState
from carlos.model.lifecycle import EARLY, VISITOR, Cause, Door, State
from carlos.model.records import InstanceRecord, Release
from carlos.model.run_spec import RunSpec
from carlos.model.screen import Screen, screen_for
from carlos.storage.services import Data

if TYPE_CHECKING:
    from carlos.engine.instances import Instances

log = logging.getLogger(__name__)

MAX_HELD = 1000
NO_VISIT = b"", b""
_GATHERED_FOR = 0.02  # at most, before an append
_NEXT_RESPONSE_WITHIN = 0.003

_tickets = count(1)


class _Waiter(NamedTuple):
    reply: asyncio.Future[Any]
    listener: Callable[[progress.News], None] | None
    entry: tuple[Door, tuple[bytes, bytes]] | None  # the request to open once a process serves


class Instance:
    serving: AppProcess | None = None  # takes new requests, which never pass through the machine
    is_closed = False
    screen: Screen | None = None
    with_static_files: Release | None = None  # its release, if that has any
    request_log: RequestLog | None = None  # from its first request
    write_log: WriteLog | None = None
    cannot_leave: str | None = None  # why its last handover failed
    _mailbox: list[m.Event] | None = None  # only during a step
    _alarm: asyncio.TimerHandle | None = None
    _changed: asyncio.Event | None = None  # only while somebody waits
    _flush: tuple[int, asyncio.Future[None]] | None = None  # responses that wait together share it
    _held = 0  # the responses that share it
    _visitors_ticket = 0  # all visitors who wait share one request

    def __init__(self, box: "Instances", state: InstanceState) -> None:
        self._box = box
        self.state = state
        self.activity = Activity(Visits(state.record, box.services.journal, box.services.clock))
        self.processes: dict[int, AppProcess] = {}
        self._work: dict[m.Work, asyncio.Task[Any]] = {}
        self._waiters: dict[int, list[_Waiter]] = {}  # by ticket

    @property
    def record(self) -> InstanceRecord:
        return self.state.record

    @property
    def declared(self) -> RunSpec:
        assert self.state.declared is not None
        return self.state.declared

    @property
    def data(self) -> Data:
        return Data(self._box.services, self.state.record, self.state.status)

    @property
    def is_awaited(self) -> bool:
        """Whether a visitor or a member waits for its wake."""
        woken_by = self.state.woken_by
        return self._visitors_ticket in self._waiters or bool(
            woken_by and woken_by[0] is Cause.COMMAND
        )

    def post(self, event: m.Event) -> None:
        if self._mailbox is not None:
            return self._mailbox.append(event)
        self._mailbox = [event]
        try:
            for each in self._mailbox:
                self._step(each)
        finally:
            self._mailbox = None
        return None

    async def ask(self, request: m.Request) -> Any:
        """The reply to a request. Raises the error with which it is refused."""
        async with self.holding(request) as result:
            return result

    @asynccontextmanager
    async def holding(self, request: m.Request) -> AsyncIterator[Any]:
        """Enter once a request has its reply. The request lasts until the block ends."""
        ticket, holds_awake = next(_tickets), isinstance(request, m.Confirm | m.Try)
        self.activity.in_flight += holds_awake
        try:
            yield await self._wait(replace(request, ticket=ticket), None)
        finally:
            self.activity.in_flight -= holds_awake
            self._withdraw(ticket)
            if isinstance(request, m.Replace):  # the caller is about to remove its directory
                await finishing(self.until(lambda state: not isinstance(state.job, m.Install)))

    async def enter(
        self, door: Door, detail: str, visit: tuple[bytes, bytes] = NO_VISIT
    ) -> OpenRequest:
        """Open a request on the serving process, and wake the instance for that if need be."""
        ticket = self._visitors_ticket
        if door is not VISITOR or ticket not in self._waiters:
            ticket = next(_tickets)
        elif len(self._waiters[ticket]) >= MAX_HELD:
            raise Unavailable(f"more than {MAX_HELD} requests are waiting for this instance")
        if door is VISITOR:
            self._visitors_ticket = ticket
            self._box.admission.hurry(self)
        self.activity.in_flight += 1
        try:
            opened: OpenRequest = await self._wait(
                m.Enter(door, detail, ticket=ticket), (door, visit)
            )
            return opened
        finally:
            self.activity.in_flight -= 1

    def open_request(
        self, app: AppProcess, door: Door, visit: tuple[bytes, bytes] = NO_VISIT, ticket: int = 0
    ) -> OpenRequest:
        self.activity.begin(door, self._box.monotonic(), visit)
        on_leave = partial(self._leave_and_withdraw, ticket) if ticket else self._leave
        return OpenRequest(app, door, on_leave, visit, self.confirmation)

    def leave_and_sweep(self, request: OpenRequest) -> None:
        """End work that starts no window, after which the instance may sleep at once."""
        request.leave()
        self._box.sweep_wakeup.set()

    def confirmation(self, app: AppProcess) -> Awaitable[None] | None:
        """What must be awaited before anything that a process has sent is passed on, if anything.

        That raises UpstreamError if the process's writes can no longer be confirmed.
        """
        if self.state.passes:
            return None
        self.notice_writes()
        state = self.state
        if app.has_ended and state.confirms:
            raise UpstreamError("its process ended before its writes were confirmed")
        if not state.holds_responses:
            return None
        if self._flush is None or self._flush[0] != state.written or self._flush[1].done():
            flush = asyncio.ensure_future(self._wait_for_store())
            flush.add_done_callback(mark_heard)
            self._flush, self._held = (state.written, flush), 0
        self._held += 1
        return asyncio.shield(self._flush[1])

    async def gather_responses(self) -> None:
        """Wait while one response after another is held, so that a single append serves them all.

        Otherwise all but the first would wait for two appends, and the app would be paused.
        """
        clock, held = self._box.monotonic, 0
        began = last = clock()
        while self.state.asked(m.Flush) and self._held < self.activity.in_flight:
            if self._held != held:
                held, last = self._held, clock()
            if clock() >= min(last + _NEXT_RESPONSE_WITHIN, began + _GATHERED_FOR):
                break
            await asyncio.sleep(0.001)

    async def _wait_for_store(self) -> None:
        try:
            await self._wait(m.Flush(ticket=next(_tickets)), None)
        except CarlosError as error:
            raise UpstreamError(f"its writes could not be confirmed: {error}") from None

    def notice_writes(self) -> None:
        if self.write_log and self._box.effects.file_events:
            self._box.effects.file_events.read()

    async def until(self, holds: Callable[[InstanceState], bool]) -> None:
        while not holds(self.state):
            self._changed = self._changed or asyncio.Event()
            await self._changed.wait()

    def log(self, kind: EventKind, **facts: Any) -> None:
        self._box.services.journal.record(self.record, kind, **facts)

    async def _wait(
        self, request: m.Request, entry: tuple[Door, tuple[bytes, bytes]] | None
    ) -> Any:
        reply = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(request.ticket, [])
        waiters.append(waiter := _Waiter(reply, progress.listener.get(), entry))
        try:
            if len(waiters) == 1:
                self.post(request)
            return await reply
        except asyncio.CancelledError:
            if self._waiters.get(request.ticket) is waiters:
                waiters.remove(waiter)
                if not waiters:
                    del self._waiters[request.ticket]
                    self._withdraw(request.ticket)
            elif reply.cancelled():
                self._withdraw(request.ticket)
            elif not reply.exception() and entry:
                reply.result().leave()
            raise

    def _withdraw(self, ticket: int) -> None:
        if any(request.ticket == ticket for request in self.state.requests):
            self.post(m.Withdrawn(ticket))
        if self.serving:
            self._box.sweep_wakeup.set()  # no new window began, so it may sleep right now

    def _leave(self, request: OpenRequest) -> None:
        self.activity.end(request.door, self._box.monotonic(), request.visit, request.sent)

    def _leave_and_withdraw(self, ticket: int, request: OpenRequest) -> None:
        self._leave(request)
        self._withdraw(ticket)

    def _step(self, event: m.Event) -> None:
        before, clock = self.state, self._box.services.clock
        now = m.Now(clock.monotonic(), clock.utc())
        try:
            self.state, effects = step(before, event, now)
        except Exception:
            # The instance may stall, but nothing is done on a state that cannot be trusted.
            return log.exception("%s: a bug made the box drop %r", self.record.host, event)
        self._follow(before, now.monotonic)
        for effect in effects:
            if isinstance(effect, m.Work):
                self._begin(effect)
            else:
                self._carry_out(effect, now.monotonic)
        self._box.note_step(self, before)
        if changed := self._changed:
            self._changed = None
            changed.set()
        return None

    def _follow(self, before: InstanceState, now: float) -> None:
        """Bring up to date what requests read without asking the machine."""
        state, activity = self.state, self.activity
        if state.serving is not before.serving:
            self.serving = self.processes[state.serving.id] if state.serving else None
            activity.is_awake, activity.held_for = bool(state.serving), None
            if before.serving and state.process is State.WAKING and activity.counter:
                activity.counter.switch(usage.COMMAND, now)
        if state.declared and state.declared is not before.declared:
            app = state.declared.app
            self.screen = screen_for(tuple(app.block), tuple(app.passive))
            activity.hibernates = state.record.hibernate
            activity.tell_meter(now)
        spec = (
            state.serving.spec if state.serving else state.declared if state.trial else state.spec
        )
        release = spec.release if spec else None
        self.with_static_files = release if release and release.plan.static else None
        self.is_closed = state.closed_by is not None
        if self.write_log and not (state.is_logged or state.append):
            self.write_log.stop()
            self.write_log = None
        elif state.is_logged and not self.write_log:
            self.write_log = self._box.effects.start_log(self)
            if before.copy is Copy.IN_USE:  # otherwise opening the copy has counted as a write
                self.post(m.Wrote())
        if self.write_log and state.process is State.SUSPENDED:
            self.write_log.stop_scanning()
        elif self.write_log and before.process is State.SUSPENDED:
            self.write_log.scan()

    def _begin(self, work: m.Work) -> None:
        # A context of its own, or its progress would go to whoever posted the last event.
        context = contextvars.Context()
        context.run(progress.listener.set, self._tell_progress)
        performing = self._box.effects.perform(work, self, self.state)
        name = f"{type(work).__name__} of {self.record.host}"
        task = self._work[work] = asyncio.create_task(performing, name=name, context=context)
        task.add_done_callback(partial(self._report, work))

    def _report(self, work: m.Work, task: asyncio.Task[Any]) -> None:
        del self._work[work]
        if task.cancelled():
            return self.post(m.Cancelled(work))
        if (error := task.exception()) is None:
            return self.post(m.Done(work, task.result()))
        if not isinstance(error, CarlosError | OSError):
            log.error("%s failed", task.get_name(), exc_info=error)
        free_frames(error)  # the state keeps the error, and a failed append's frames hold its data
        return self.post(
            m.Failed(work, error if isinstance(error, CarlosError) else CarlosError(str(error)))
        )

    def _tell_progress(self, news: progress.News) -> None:
        for waiters in self._waiters.values():
            for listener in filter(None, (waiter.listener for waiter in waiters)):
                listener(news)

    def _carry_out(self, note: m.Note, now: float) -> None:
        activity, meter = self.activity, self._box.services.meter
        match note:
            case m.Reply():
                self._reply(note)
            case m.Cancel(work) if work in self._work:
                self._work[work].cancel()
            case m.SetAlarm(at):
                if self._alarm:
                    self._alarm.cancel()
                later = asyncio.get_running_loop().call_later
                # The loop's timers count milliseconds, and a shorter wait would spin.
                self._alarm = (
                    None if at is None else later(max(at - now, 0.001), self.post, m.Alarm())
                )
            case m.Cut():
                for app in self.processes.values():
                    app.cut()
            case m.Woke(cause, detail):
                starting, activity.idle_cause = usage.OF_WAKE[cause]
                activity.counter = meter.begin(self.record, starting)
                self.log(EventKind.WOKE, cause=cause, detail=detail)
            case m.Serve():
                self._serve(note, now)
            case m.Slept(ending, seconds, is_suspended):
                activity.visits.flush(now)
                if counter := activity.counter:
                    self.log(
                        EventKind.SLEPT, ending=ending, seconds=seconds, suspended=is_suspended
                    )
                    meter.end(counter, early=ending in EARLY)
                activity.counter = None
                self._box.admission.leave(self)
            case m.Saved(snapshot):
                facts = {"number": snapshot.number, "occasion": snapshot.occasion}
                self.log(EventKind.SAVED, size=snapshot.size, **facts)
            case m.Recovered(message):
                self.log(EventKind.DATA, message=message)
            case m.Trouble(message, news):
                self.log(EventKind.TROUBLE, message=message, news=news)

    def _serve(self, note: m.Serve, now: float) -> None:
        app = self.processes[note.process]
        version, process = app.spec.version, app.server.process
        if note.is_first:
            assert self.state.admitted_at is not None
            start = "resumed" if app.has_served else app.server.kind
            self.activity.last_active, seconds = now, now - self.state.admitted_at
            self.log(EventKind.READY, version=version, seconds=seconds, start=start)
        else:
            self.log(EventKind.SWAPPED, version=version)
        self.activity.tell_meter(now)
        if not app.has_served:
            app.has_served = True
            process.exited.add_done_callback(
                lambda _: self.post(m.Exited(note.process, process.ending(), process.last_output()))
            )
        if app is self.serving:
            self._box.effects.start_sidecars(self, app)

    def _reply(self, note: m.Reply) -> None:
        """A request is opened here and now, before any later step could stop its process."""
        for reply, _, entry in self._waiters.pop(note.ticket, ()):
            if reply.cancelled():
                continue
            if note.error:
                reply.set_exception(_copy_of(note.error))
            elif entry:
                door, visit = entry
                ticket = 0 if door is VISITOR else note.ticket
                reply.set_result(
                    self.open_request(self.processes[note.result], door, visit, ticket)
                )
            else:
                reply.set_result(note.result)


def _copy_of(error: CarlosError) -> CarlosError:
    """Each waiter gets an error of its own, because callers add hints to it."""
    duplicate = Exception.__new__(type(error))
    duplicate.args = error.args
    duplicate.__dict__.update(error.__dict__)
    return duplicate
