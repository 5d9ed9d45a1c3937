"""One serving process of an instance, with its sidecar and the work that it has open."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from carlos.core.blueprint import Blueprint
from carlos.core.lifecycle import PASSIVE, Door
from carlos.process import Process, Server, Supervisor

_EXIT_NOTICED_WITHIN = 1.0
_PASSIVE_GRACE = 1.0  # so that a monitor which calls just before a stop gets its answer


class Stay:
    """One request, stream or tick, from its door until `leave`."""

    __slots__ = ("_on_leave", "door", "on_cut", "sent", "upstream", "version", "visit", "worker")

    def __init__(
        self,
        worker: "Worker",
        door: Door,
        on_leave: Callable[["Stay"], None],
        visit: tuple[bytes, bytes] = (b"", b""),
    ) -> None:
        self.worker = worker
        self.door = door
        self.upstream = worker.server.upstream
        self.version = worker.version
        self.on_cut: Callable[[], None] | None = None
        self.sent = 0
        self.visit = visit  # a visitor's target and user agent
        self._on_leave = on_leave
        worker.stays.add(self)

    def leave(self) -> None:
        self.worker.release(self)
        self._on_leave(self)

    async def process_died(self) -> bool:
        """After a broken connection: whether the door would now lead to a new process."""
        exited = self.worker.server.process.exited
        await asyncio.wait([exited], timeout=_EXIT_NOTICED_WITHIN)
        return exited.done()


class Worker:
    def __init__(self, blueprint: Blueprint, server: Server) -> None:
        self.blueprint = blueprint
        self.server = server
        self.commands: set[Process] = set()
        self.version = (blueprint.version or "").encode()
        self.stays: set[Stay] = set()
        self.sidecar: Supervisor | None = None
        self._stay_ended = asyncio.Event()

    @property
    def is_busy(self) -> bool:
        return any(stay.door.counts for stay in self.stays)

    def release(self, stay: Stay) -> None:
        self.stays.discard(stay)
        self._stay_ended.set()

    def cut(self, *, spare_ticks: bool = False) -> None:
        for stay in list(self.stays):
            if not (spare_ticks and stay.door.outlasts_release):
                self.release(stay)
                if stay.on_cut:
                    stay.on_cut()

    async def stop_sidecar(self) -> None:
        if self.sidecar:
            await self.sidecar.stop()

    async def retire(self, patience: float) -> None:
        """Give open requests `patience` seconds and ticks as long as they take, then stop."""
        await self.stop_sidecar()
        # What a dead process had already answered may still be on its way to the visitor.
        if not self.server.process.exited.done():
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._while(lambda: self.is_busy)
            self.cut(spare_ticks=True)
            await self._while(lambda: self.is_busy)
            with suppress(TimeoutError):
                async with asyncio.timeout(_PASSIVE_GRACE):
                    await self._while(lambda: any(stay.door is PASSIVE for stay in self.stays))
        await asyncio.gather(self.server.stop(), *(command.stop() for command in self.commands))

    async def _while(self, condition: Callable[[], bool]) -> None:
        while condition():
            self._stay_ended.clear()
            await self._stay_ended.wait()
