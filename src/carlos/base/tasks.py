"""Background work that is owned, logged when it fails, and can be woken."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from typing import Any, NoReturn, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from carlos.model.errors import CarlosError

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_MOMENT = 0.01


class Tasks:
    """Owns background tasks. Unlike in a TaskGroup, one's failure leaves the others running."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
        task = asyncio.create_task(work, name=name)
        self._running.add(task)
        task.add_done_callback(self._reap)
        return task

    def __iter__(self) -> Iterator[asyncio.Task[None]]:
        return iter(self._running)

    async def join(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    async def cancel(self) -> None:
        while running := list(self._running):  # more may be spawned while these unwind
            for task in running:
                task.cancel()
            await asyncio.wait(running)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            bug = None if isinstance(error, CarlosError | OSError) else error
            log.error("%s failed: %s", task.get_name(), error, exc_info=bug)


class Wakeup:
    """Wakes one loop. If it is set while the loop is busy, the next wait ends at once."""

    def __init__(self) -> None:
        self._event = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def set(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._event.set()

    def set_soon(self) -> None:
        """Wake the loop in a moment, so that a visitor who is waiting now goes first."""
        self._timer = self._timer or asyncio.get_running_loop().call_later(_MOMENT, self.set)

    async def wait(self, timeout: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._event.wait()
        self._event.clear()


class Locks:
    """A lock for each name, which is forgotten while nobody holds it or waits for it."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def __call__(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())


async def repeat(
    step: Callable[[], Awaitable[float | None]], wakeup: Wakeup, name: str
) -> NoReturn:
    """Run `step` for ever: again after the seconds that it returns, or when `wakeup` is set."""
    last_failure = None
    while True:
        try:
            pause = await step()
        except Exception as error:
            if repr(error) != last_failure:
                bug = not isinstance(error, CarlosError | OSError)
                log.error("%s failed and will keep trying: %s", name, error, exc_info=bug)
            last_failure = repr(error)
            await asyncio.sleep(1)
        else:
            last_failure = None
            # The loop's timers count milliseconds; a shorter wait would spin.
            await wakeup.wait(None if pause is None else max(pause, 0.001))


async def cancel(task: asyncio.Task[Any] | None) -> None:
    """Cancel a task and wait until it has unwound."""
    if task and not task.done():
        task.cancel()
        await asyncio.wait([task])


def free_frames(error: BaseException | None) -> None:
    """Let go of the variables that an error's traceback holds, and those of its causes."""
    while error:
        error.__traceback__ = None  # clearing its frames would close one that is only suspended
        error = error.__context__


def mark_heard(done: asyncio.Future[Any]) -> None:
    """A callback for work that nobody need await, so that asyncio does not log its failure."""
    if not done.cancelled():
        done.exception()


async def shielded(work: Awaitable[T]) -> T:
    """Await work that outlives a cancellation. If it then fails, the failure is logged."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.add_done_callback(_report_unheard)
        raise


def _report_unheard(task: asyncio.Future[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        if isinstance(error, CarlosError | OSError):
            log.warning("work that was no longer awaited failed: %s", error)
        else:
            log.error("work that was no longer awaited failed", exc_info=error)


async def finishing(work: Awaitable[T]) -> T:
    """Await work, and delay a cancellation until it ends, so that the caller's locks cover it."""
    task = asyncio.ensure_future(work)
    try:
        return await shielded(task)
    finally:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await work, and ignore a cancellation. Use this only for the last step of a task."""
    task = asyncio.ensure_future(work)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    return task.result()


async def first_of(*works: Awaitable[T]) -> T:
    """The outcome of whichever ends first. The others have been cancelled by then."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def all_of(works: Iterable[Awaitable[Any]]) -> list[Any]:
    """Await all the work, and only then raise the first failure."""
    outcomes = await asyncio.gather(*works, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


async def forever() -> NoReturn:
    while True:
        await asyncio.Future()


class Signal:
    """Wakes all who wait, and is forgotten if nobody does."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def send(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return await finishing(asyncio.to_thread(work, *args, **kwargs))
