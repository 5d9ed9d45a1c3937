"""Reports changes to files in watched directories, through one inotify instance.

The kernel queues an event before the call that made the change returns. So once the queue has
been read, every change that a process made before it sent something has been reported.
"""

import asyncio
import fcntl
import os
import select
import struct
import termios
from collections.abc import Callable
from contextlib import suppress

from carlos.base.sandbox.kernel import call

MODIFIED, ATTRIBUTES, MOVED_FROM, MOVED_TO, CREATED, DELETED = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
OVERFLOWED, IS_DIRECTORY = 0x4000, 0x40000000
_WATCH_ENDED, _WHILE_LINKED = 0x8000, 0x04000000
_WANTED = MODIFIED | ATTRIBUTES | MOVED_FROM | MOVED_TO | CREATED | DELETED | _WHILE_LINKED
_HEAD = struct.Struct("iIII")
_READ_EVERY = 0.05  # at most, unless somebody asks; a busy writer must not keep the loop busy

Listener = Callable[[str, int], None]  # is given a file's name and the event's flags


class FileEvents:
    def __init__(self) -> None:
        self._queue = call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        self._poll = select.poll()
        self._poll.register(self._queue, select.POLLIN)
        self._listeners: dict[int, Listener] = {}

    def watch(self, directory: int, listener: Listener) -> int:
        """Watch an open directory, but not those below it. Any thread may call this."""
        path = f"/proc/self/fd/{directory}".encode()
        watch = call("inotify_add_watch", self._queue, path, _WANTED)
        self._listeners[watch] = listener
        return watch

    def unwatch(self, watch: int) -> None:
        if self._listeners.pop(watch, None):
            with suppress(OSError):  # its directory has gone
                call("inotify_rm_watch", self._queue, watch)

    def read(self) -> None:
        """Tell the listeners of all that is queued by now. A busy writer may never stop adding."""
        if not self._poll.poll(0):
            return
        (size,) = struct.unpack("i", fcntl.ioctl(self._queue, termios.FIONREAD, bytes(4)))
        events, at = os.read(self._queue, size), 0
        while at < len(events):
            watch, flags, _, length = _HEAD.unpack_from(events, at)
            at += _HEAD.size + length
            if flags & OVERFLOWED:
                for each in list(self._listeners.values()):
                    each("", OVERFLOWED)
            elif flags & _WATCH_ENDED:
                self._listeners.pop(watch, None)
            elif listener := self._listeners.get(watch):
                listener(os.fsdecode(events[at - length : at].rstrip(b"\0")), flags)

    async def run(self) -> None:
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        while True:
            loop.add_reader(self._queue, is_readable.set)
            try:
                await is_readable.wait()
            finally:
                loop.remove_reader(self._queue)
            is_readable.clear()
            self.read()
            await asyncio.sleep(_READ_EVERY)

    def close(self) -> None:
        os.close(self._queue)
