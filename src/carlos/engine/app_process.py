"""One web process of an instance, with its sidecars, commands, holds and open requests."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from pydantic import BaseModel, Field, ValidationError

from carlos.base.http.messages import UpstreamError
from carlos.base.process.interface import Process, StartFailed
from carlos.base.process.server import Server, until_ready
from carlos.base.process.supervisor import Supervisor
from carlos.model.lifecycle import HOLD, PASSIVE, UNCOUNTED, VISITED, VISITOR, Door
from carlos.model.run_spec import RunSpec

_EXIT_NOTICED_WITHIN = 1.0
_PASSIVE_GRACE = 1.0  # so that a monitor which calls just before a stop gets its answer
_YEAR_9000 = 221_845_392_000


class OpenRequest:
    """One request, stream or tick, from when it gets a process until `leave` is called."""

    __slots__ = (
        "_confirmation",
        "_on_leave",
        "app",
        "door",
        "mark",
        "on_cut",
        "sent",
        "upstream",
        "version",
        "visit",
    )

    def __init__(
        self,
        app: "AppProcess",
        door: Door,
        on_leave: Callable[["OpenRequest"], None],
        visit: tuple[bytes, bytes],
        confirmation: Callable[["AppProcess"], Awaitable[None] | None],
    ) -> None:
        self.app = app
        self.door = door
        self.mark = VISITED if door is VISITOR else UNCOUNTED
        self.upstream = app.server.upstream
        self.version = app.version
        self.on_cut: Callable[[], None] | None = None
        self.sent = 0
        self.visit = visit  # a visitor's target and user agent
        self._on_leave = on_leave
        self._confirmation = confirmation
        app.open_requests.add(self)

    def confirmation(self) -> Awaitable[None] | None:
        return self._confirmation(self.app)

    def leave(self) -> None:
        self.app.forget(self)
        self._on_leave(self)

    async def process_died(self) -> bool:
        """Whether the process has exited, so that a retry would reach a new one."""
        exited = self.app.server.process.exited
        await asyncio.wait([exited], timeout=_EXIT_NOTICED_WITHIN)
        return exited.done()


class _NextDue(BaseModel, strict=True):
    due: float = Field(ge=0, lt=_YEAR_9000)


class AppProcess:
    def __init__(self, spec: RunSpec, server: Server) -> None:
        self.spec = spec
        self.server = server
        self.version = (spec.version or "").encode()
        self.commands: set[Process] = set()
        self.open_requests: set[OpenRequest] = set()
        self.sidecars: list[Supervisor] = []
        self.has_served = False
        self.takes_holds = True
        self.has_ended = False
        self._request_ended = asyncio.Event()

    def forget(self, request: OpenRequest) -> None:
        self.open_requests.discard(request)
        self._request_ended.set()

    def cut(self, *, spare_ticks: bool = False) -> None:
        for request in list(self.open_requests):
            if not (spare_ticks and request.door.outlasts_release):
                self.forget(request)
                if request.on_cut:
                    request.on_cut()

    async def stop_sidecars(self) -> None:
        await asyncio.gather(*(sidecar.stop() for sidecar in self.sidecars))

    async def drain(self, timeout: float) -> None:
        """Give open requests `timeout` seconds, and ticks as long as they take."""
        # What a dead process had already answered may still be on its way to the visitor.
        if self.server.process.exited.done():
            return
        try:
            async with asyncio.timeout(timeout):
                await self._while_any(lambda door: door.counts)
        except TimeoutError:
            self.cut(spare_ticks=True)
            await self._while_any(lambda door: door.counts)

    async def next_due(self, timeout: float) -> float:
        """Ask the app when its own work is next due. Gives Unix seconds, or 0 for never."""
        try:
            async with asyncio.timeout(timeout):
                reply = await self.server.call("GET", "/api/next-due", {})
            return _NextDue.model_validate_json(reply.body).due if reply.status == 200 else 0
        except (TimeoutError, UpstreamError, ValidationError):
            return 0

    async def suspend(self, timeout: float) -> None:
        """Freeze the process. Raises StartFailed if it no longer answers."""
        self._end_holds()
        await self.stop_sidecars()
        await self._end_uncounted_requests()
        if await self.server.process.page_out():  # a request brings back what requests need
            await until_ready(self.server, self.spec.app.health, timeout)
        await self.server.process.freeze()

    async def resume(self, timeout: float) -> None:
        self.takes_holds = True
        if not self.server.process.thaw():
            raise StartFailed("one of its processes has ended")
        await until_ready(self.server, self.spec.app.health, timeout)

    async def terminate(self) -> None:
        self._end_holds()
        await self.stop_sidecars()
        await self._end_uncounted_requests()
        await asyncio.gather(self.server.stop(), *(command.stop() for command in self.commands))

    async def _end_uncounted_requests(self) -> None:
        if not self.server.process.exited.done():
            with suppress(TimeoutError):
                async with asyncio.timeout(_PASSIVE_GRACE):
                    await self._while_any(lambda door: door is PASSIVE)
            self.cut()

    def _end_holds(self) -> None:
        self.takes_holds = False
        for request in list(self.open_requests):
            if request.door is HOLD and request.on_cut:
                request.on_cut()

    async def _while_any(self, is_wanted: Callable[[Door], bool]) -> None:
        while any(is_wanted(request.door) for request in self.open_requests):
            self._request_ended.clear()
            await self._request_ended.wait()
