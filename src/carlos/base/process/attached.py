"""A process whose output goes to a person unchanged, and no faster than they take it."""

import asyncio
import os
import termios
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from carlos.base.process.launcher import Launch, Launcher
from carlos.base.sandbox.kernel import memfd_create

Relay = Callable[[str, bytes], Awaitable[None]]  # takes the stream's name and a piece of it

_STREAMS = ("stdout", "stderr")
_READ_BYTES = 64 * 1024
_FULL_TERMINAL_TRIED_EVERY = 0.02


@dataclass(frozen=True)
class Terminal:
    rows: int
    columns: int
    kind: str  # as in $TERM


class Attached:
    def __init__(self, launcher: Launcher, launch: Launch, stdin: bytes | Terminal) -> None:
        """Start the process with all its input at once, or else on a pseudo-terminal."""
        self._terminal: int | None = None
        with ExitStack() as theirs, ExitStack() as ours:
            if isinstance(stdin, Terminal):
                self._terminal, given = os.openpty()
                ours.callback(os.close, self._terminal)
                theirs.callback(os.close, given)
                os.set_blocking(self._terminal, False)
                self.resize(stdin.rows, stdin.columns)
                stdio, outputs = (given, given, given), [os.dup(self._terminal)]
                launch = _on_terminal(launch, stdin.kind, Path(os.ttyname(given)))
            else:
                file = theirs.enter_context(os.fdopen(memfd_create("stdin"), "w+b"))
                file.write(stdin)
                file.seek(0)
                pipes = [os.pipe() for _ in _STREAMS]
                for _, writing in pipes:
                    theirs.callback(os.close, writing)
                stdio = file.fileno(), pipes[0][1], pipes[1][1]
                outputs = [reading for reading, _ in pipes]
            self._outputs = outputs
            for output in outputs:
                ours.callback(os.close, output)
            self.process = launcher.launch(replace(launch, stdio=stdio))
            self._descriptors = ours.pop_all()

    async def relay(self, to: Relay, first: Awaitable[None] | None = None) -> int:
        """Pass the output on, and return the exit status once all its processes are gone.

        The process is stopped if this is cancelled, also while it awaits `first`.
        """
        copies = [
            asyncio.create_task(_copy(output, name, to))
            for output, name in zip(self._outputs, _STREAMS, strict=False)
        ]
        try:
            if first:
                await first
            status = await asyncio.shield(self.process.exited)
            await self.process.stop()
            await asyncio.wait(copies)
            return status
        finally:
            for copy in copies:
                copy.cancel()
            for output in self._outputs:
                asyncio.get_running_loop().remove_reader(output)
            self._terminal = None
            self._descriptors.close()  # a shell ignores SIGTERM, and ends when its terminal does
            await self.process.stop()

    async def type(self, keys: bytes) -> None:
        """Send keys to the terminal, no faster than the process takes them."""
        while keys and self._terminal is not None:
            try:
                keys = keys[os.write(self._terminal, keys) :]
            except BlockingIOError:
                await asyncio.sleep(_FULL_TERMINAL_TRIED_EVERY)
            except OSError:  # the process has closed it
                return

    def resize(self, rows: int, columns: int) -> None:
        if self._terminal is not None:
            termios.tcsetwinsize(self._terminal, (rows, columns))


def _on_terminal(launch: Launch, kind: str, device: Path) -> Launch:
    """The launch with $TERM, and with access to its own terminal, to which /dev/stderr leads."""
    variables = {**launch.environment.variables, "TERM": kind}
    access = launch.access and replace(launch.access, write=[*launch.access.write, device])
    environment = replace(launch.environment, variables=variables)
    return replace(launch, environment=environment, access=access)


async def _copy(output: int, name: str, to: Relay) -> None:
    with suppress(OSError):  # a terminal ends with EIO
        while piece := await _read(output):
            await to(name, piece)


async def _read(output: int) -> bytes:
    loop = asyncio.get_running_loop()
    while True:
        readable = asyncio.Event()
        loop.add_reader(output, readable.set)
        await readable.wait()
        loop.remove_reader(output)
        with suppress(BlockingIOError):  # Ctrl-C discards what a terminal had ready
            return os.read(output, _READ_BYTES)
