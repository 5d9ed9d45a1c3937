"""The `carlos` command on a pseudo-terminal, as a person runs it."""

import os
import select
import signal
import termios
from contextlib import contextmanager

from tests.support.waiting import until


class Terminal:
    def __init__(self, own_end):
        self.own_end, self.process = own_end, None
        self.seen, self._unread = "", 0

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.own_end, (rows, columns))
        self.process.send_signal(signal.SIGWINCH)

    def expect(self, text):
        def has_come():
            while select.select([self.own_end], [], [], 0)[0]:
                self.seen += os.read(self.own_end, 65536).decode(errors="replace")
            return text in self.seen[self._unread :]

        try:
            until(has_come, f"{text!r} on the terminal", timeout=120)
        finally:
            print(repr(self.seen[self._unread :]))
        self._unread = self.seen.index(text, self._unread) + len(text)

    def converse(self, keys, answer):
        until(
            lambda: not termios.tcgetattr(self.own_end)[3] & termios.ICANON, "raw mode", timeout=120
        )
        os.write(self.own_end, keys.encode())
        self.expect(answer)


@contextmanager
def on_a_terminal(box, *arguments):
    own_end, theirs = os.openpty()
    termios.tcsetwinsize(own_end, (24, 80))
    terminal = Terminal(own_end)
    terminal.process = box.start_cli(*arguments, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        yield terminal
    finally:
        terminal.process.kill()
        terminal.process.wait()
        os.close(own_end)
        os.close(theirs)
