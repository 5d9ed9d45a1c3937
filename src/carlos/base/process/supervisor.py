"""Keeps one process running, restarting it with back-off."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from carlos.base.tasks import cancel
from carlos.model.errors import CarlosError
from carlos.model.times import MINUTE, back_off, format_duration

_STEADY_AFTER = MINUTE


class Supervised(Protocol):
    @property
    def exited(self) -> asyncio.Future[int]: ...

    def ending(self) -> str: ...

    async def stop(self) -> None: ...


class Supervisor:
    def __init__(
        self,
        start: Callable[[], Supervised],
        report: Callable[[str], None],
        before: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        self._before = before
        self._start = start
        self._report = report
        self._process: Supervised | None = None
        self._task = asyncio.create_task(self._keep_running())

    async def leave_running(self) -> None:
        await cancel(self._task)
        self._process = None

    async def stop(self) -> None:
        await cancel(self._task)
        if self._process:
            await self._process.stop()

    async def _keep_running(self) -> None:
        loop = asyncio.get_running_loop()
        failures = 0
        if self._before:
            await self._before()
        while True:
            began = loop.time()
            ending = await self._run_once()
            failures = 1 if loop.time() - began >= _STEADY_AFTER else failures + 1
            self._report(f"{ending}; starting it again in {format_duration(back_off(failures))}")
            await asyncio.sleep(back_off(failures))

    async def _run_once(self) -> str:
        try:
            self._process = self._start()
        except CarlosError as error:
            return str(error)
        await asyncio.shield(self._process.exited)
        await self._process.stop()
        return self._process.ending()
