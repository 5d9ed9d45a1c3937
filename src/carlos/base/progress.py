"""Reports the progress of long work to whoever asked for that work, if anybody listens."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
News = dict[str, Any]

listener: ContextVar[Callable[[News], None] | None] = ContextVar("listener", default=None)

_advances = 0  # rises whenever any work in this process, or in its jobs, gets further


def tell(news: News) -> None:
    global _advances
    _advances += bool(news.get("done"))
    if listen := listener.get():
        listen(news)


class Stage:
    """One stage of work, told at each hundredth of its total and at least each second."""

    def __init__(self, stage: str, total: int | None = None) -> None:
        self._stage = stage
        self._total = total
        self._done = 0
        self._tell()

    def advance(self, amount: int) -> None:
        before, self._done = self._done, self._done + amount
        is_step = self._total and before * 100 // self._total != self._done * 100 // self._total
        if is_step or time.monotonic() - self._told_at >= 1:
            self._tell()

    def _tell(self) -> None:
        self._told_at = time.monotonic()
        tell({"stage": self._stage, "done": self._done, "total": self._total})


async def unless_stalled(work: Coroutine[Any, Any, T], seconds: float) -> T:
    """Await `work`, but cancel it and raise TimeoutError once nothing advances for `seconds`."""
    task = asyncio.create_task(work)
    try:
        while True:
            before = _advances
            if (await asyncio.wait([task], timeout=seconds))[0]:
                return task.result()
            if _advances == before:
                raise TimeoutError
    finally:
        task.cancel()
        await asyncio.wait([task])
