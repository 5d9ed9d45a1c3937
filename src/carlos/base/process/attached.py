"""A process whose output goes to a person unchanged, and no faster than they take it."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace

from carlos.base.process.launcher import Launch, Launcher
from carlos.base.sandbox.kernel import memfd_create

Relay = Callable[[str, bytes], Awaitable[None]]  # takes the stream's name and a piece of it

_STREAMS = ("stdout", "stderr")
_READ_BYTES = 64 * 1024


class Attached:
    def __init__(self, launcher: Launcher, launch: Launch, stdin: bytes) -> None:
        with ExitStack() as theirs, ExitStack() as ours:
            given = theirs.enter_context(os.fdopen(memfd_create("stdin"), "w+b"))
            given.write(stdin)
            given.seek(0)
            pipes = [os.pipe() for _ in _STREAMS]
            self._pipes = [ours.enter_context(os.fdopen(reading, "rb")) for reading, _ in pipes]
            for _, writing in pipes:
                theirs.callback(os.close, writing)
            stdio = given.fileno(), pipes[0][1], pipes[1][1]
            self.process = launcher.launch(replace(launch, stdio=stdio))
            ours.pop_all()

    async def relay(self, to: Relay) -> int:
        """Pass the output on, and return the exit status once all its processes are gone."""
        copies = [asyncio.create_task(self._copy(n, to)) for n in range(len(_STREAMS))]
        try:
            status = await asyncio.shield(self.process.exited)
            await self.process.stop()
            await asyncio.wait(copies)
            return status
        finally:
            for copy in copies:
                copy.cancel()
            await self.process.stop()

    async def _copy(self, number: int, to: Relay) -> None:
        reader = asyncio.StreamReader()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), self._pipes[number]
        )
        try:
            while piece := await reader.read(_READ_BYTES):
                await to(_STREAMS[number], piece)
        finally:
            transport.close()
