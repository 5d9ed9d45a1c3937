"""A program of the box's own that goes on running through a reload.

It is a direct child of the box, because a reload ends the spawner, and keeps the box's process id.
"""

import asyncio
import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from carlos.base.files import new_id
from carlos.base.process.interface import StartFailed, exit_in_words
from carlos.base.process.listeners import Listener, listeners_of
from carlos.base.process.output import Output, Sink
from carlos.base.process.tree import LaunchRecords, ProcessTree, read_stat, until_readable
from carlos.base.sandbox.kernel import pidfd_open
from carlos.base.sandbox.template import MARKER_VARIABLE


class Running(NamedTuple):
    marker: str
    pid: int
    output: int  # the descriptor of its pipe


def start(
    command: Sequence[str], directory: Path, variables: Mapping[str, str], passed: Sequence[int]
) -> Running:
    marker, (reading, writing) = new_id(), os.pipe()
    try:
        process = subprocess.Popen(
            command,
            cwd=directory,
            env={**variables, MARKER_VARIABLE: marker},
            stdin=subprocess.DEVNULL,
            stdout=writing,
            stderr=writing,
            pass_fds=passed,
            start_new_session=True,
        )
    except OSError as error:
        os.close(reading)
        raise StartFailed(f"could not be started: {error}") from error
    finally:
        os.close(writing)
    process.returncode = 0  # so that only LastingProcess collects its status
    return Running(marker, process.pid, reading)


class LastingProcess:
    def __init__(self, running: Running, sink: Sink, records: LaunchRecords) -> None:
        stat = read_stat(running.pid)
        self._tree = ProcessTree(running.marker, running.pid, stat.started if stat else 0)
        self._output = Output(running.output, sink, ())
        self._records = records
        records.note(self._tree)
        self.exited = asyncio.create_task(self._exit_status())

    def ending(self) -> str:
        return exit_in_words(self.exited.result())

    def last_output(self) -> str:
        return self._output.tail()

    async def listeners(self) -> list[Listener]:
        return await asyncio.to_thread(listeners_of, [self._tree.leader])

    def detach(self) -> Running | None:
        """Stop following the process, and leave it running. None if it has ended."""
        if self.exited.done() or (pipe := self._output.detach()) is None:
            return None
        self.exited.cancel()
        return Running(self._tree.marker, self._tree.leader, pipe)

    async def stop(self) -> None:
        if not self.exited.cancelled():
            await self._tree.end(self._records.timeout)
            await asyncio.shield(self.exited)
            self._output.close()
            self._records.remove(self._tree)

    async def _exit_status(self) -> int:
        with ExitStack() as opened:
            opened.callback(os.close, handle := pidfd_open(self._tree.leader))
            await until_readable(handle)
        return os.waitstatus_to_exitcode(os.waitpid(self._tree.leader, 0)[1])
