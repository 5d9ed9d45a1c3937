"""A process's output: whole lines with the secrets taken out, and its tail."""

import asyncio
import codecs
import json
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from urllib.parse import quote, quote_plus

Sink = Callable[[str], None]

TAIL_CHARACTERS = 4096
SHORTEST_SECRET = 6  # hiding anything shorter would garble ordinary text, and so reveal it
_LONGEST_LINE = 16 * 1024
_READ_BYTES = 64 * 1024
_BYTES_A_SECOND = 2 * 1024 * 1024  # a flood slows its writer, and not the loop
_LEAST_REST = 0.005


class Output:
    def __init__(self, pipe: int, sink: Sink, secrets: Collection[str]) -> None:
        self._pipe: int | None = pipe
        self._sink = sink
        spellings = (spelling for secret in secrets for spelling in _spellings(secret))
        lines = {line.strip() for spelling in spellings for line in spelling.splitlines()}
        self._secrets = sorted((s for s in lines if len(s) >= SHORTEST_SECRET), key=len)[::-1]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = self._tail = ""
        self._loop = asyncio.get_running_loop()
        os.set_blocking(pipe, False)
        self._listen()

    def tail(self) -> str:
        self._read()
        return (self._tail + self._hidden(self._unfinished))[-TAIL_CHARACTERS:].strip()

    def detach(self) -> int | None:
        """Stop reading, and give up the pipe, unless it has ended."""
        self._read()
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            self._loop.remove_reader(pipe)
        return pipe

    def close(self) -> None:
        self._read()
        self._close_pipe()

    def _listen(self) -> None:
        if self._pipe is not None:
            self._loop.add_reader(self._pipe, self._read_and_rest, self._pipe)

    def _read_and_rest(self, pipe: int) -> None:
        self._loop.remove_reader(pipe)
        self._loop.call_later(max(_LEAST_REST, self._read() / _BYTES_A_SECOND), self._listen)

    def _read(self) -> int:
        with suppress(BlockingIOError):
            if self._pipe is not None and (chunk := os.read(self._pipe, _READ_BYTES)):
                self._take(self._decoder.decode(chunk))
                return len(chunk)
            self._close_pipe()
        return 0

    def _take(self, text: str) -> None:
        lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        self._emit(lines + newline)
        margin = len(self._secrets[0]) if self._secrets else 1  # one may straddle the cut
        if len(self._unfinished) > _LONGEST_LINE + margin:
            hidden = self._hidden(self._unfinished)
            self._unfinished = hidden[-margin:]
            self._emit(hidden[:-margin] + "\n")

    def _emit(self, lines: str) -> None:
        if lines := self._hidden(lines):
            self._tail = (self._tail + lines)[-TAIL_CHARACTERS:]
            self._sink(lines)

    def _hidden(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text

    def _close_pipe(self) -> None:
        if self._pipe is not None:
            self._loop.remove_reader(self._pipe)
            os.close(self._pipe)
            self._pipe = None
            if self._unfinished:
                self._take("\n")


def _spellings(secret: str) -> set[str]:
    """A secret as it is, quoted as text or bytes, and escaped in a URL."""
    quoted = repr(secret)[1:-1], json.dumps(secret)[1:-1], repr(secret.encode())[2:-1]
    return {secret, *quoted, quote(secret), quote(secret, safe=""), quote_plus(secret)}
