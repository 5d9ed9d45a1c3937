"""A process's output: its tail in memory, and a bounded file."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

TAIL_BYTES = 4096
FILE_BYTES = 1024 * 1024
_READ_BYTES = 64 * 1024
_REST = 0.005  # after each read, so that a flood slows its writer and not the loop


class Output:
    def __init__(self, pipe: int, path: Path) -> None:
        self._pipe: int | None = pipe
        self._path = path
        self._tail = b""
        self._loop = asyncio.get_running_loop()
        os.set_blocking(pipe, False)
        self._listen()

    def tail(self) -> str:
        self._read()
        return self._tail.decode(errors="replace").strip()

    def close(self) -> None:
        self._read()
        self._close_pipe()

    def _listen(self) -> None:
        if self._pipe is not None:
            self._loop.add_reader(self._pipe, self._read_and_rest, self._pipe)

    def _read_and_rest(self, pipe: int) -> None:
        self._loop.remove_reader(pipe)
        self._read()
        self._loop.call_later(_REST, self._listen)

    def _read(self) -> None:
        if self._pipe is None:
            return
        with suppress(BlockingIOError):
            if chunk := os.read(self._pipe, _READ_BYTES):
                self._tail = (self._tail + chunk)[-TAIL_BYTES:]
                self._append(chunk)
            else:
                self._close_pipe()

    def _append(self, chunk: bytes) -> None:
        with suppress(OSError), self._path.open("ab") as file:  # a full disk must not stop the app
            file.write(chunk)
            if file.tell() > FILE_BYTES:
                self._path.replace(f"{self._path}.1")

    def _close_pipe(self) -> None:
        if self._pipe is not None:
            self._loop.remove_reader(self._pipe)
            os.close(self._pipe)
            self._pipe = None
