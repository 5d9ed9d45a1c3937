"""What a box passes to the process that replaces it in a reload, and the passing itself.

The reader may be a later version, so the record only gains fields.
"""

import os
import signal
import sys
from dataclasses import dataclass, field
from typing import NoReturn

from pydantic import TypeAdapter

from carlos.base.process.lasting import Running
from carlos.base.sandbox.kernel import memfd_create

_VARIABLE = "CARLOS_HANDOVER"
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass
class Handover:
    """The numbers of sockets, connections and the lock are descriptors."""

    sockets: dict[str, int] = field(default_factory=dict)
    connections: dict[int, str] = field(default_factory=dict)  # with what each has sent, in hex
    lock: int | None = None
    caddy: Running | None = None
    question_path: str = ""  # at which that Caddy asks about certificates
    lease: int | None = None
    signals: list[int] = field(default_factory=list)  # that came while the box was being replaced

    def collect_signals(self) -> None:
        for number in SIGNALS:
            signal.signal(number, lambda number, _: self.signals.append(number))

    def set_inheritable(self, inheritable: bool) -> None:
        others = [self.lock, self.caddy.output if self.caddy else None]
        for descriptor in (*self.sockets.values(), *self.connections, *filter(None, others)):
            os.set_inheritable(descriptor, inheritable)


def received() -> Handover:
    """What the last process has left. It is empty unless this one is the result of a reload."""
    if not (descriptor := os.environ.pop(_VARIABLE, "")):
        return Handover()
    with os.fdopen(int(descriptor), "rb") as file:
        handover = TypeAdapter(Handover).validate_json(file.read())
    handover.set_inheritable(False)
    handover.collect_signals()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    return handover


def replace_process(handover: Handover) -> NoReturn:
    """Run this process's own command line again, under the same process id."""
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # they stay pending for the next process
    os.pwrite(descriptor := memfd_create("handover"), TypeAdapter(Handover).dump_json(handover), 0)
    os.set_inheritable(descriptor, True)
    handover.set_inheritable(True)
    os.execvpe(sys.orig_argv[0], sys.orig_argv, os.environ | {_VARIABLE: str(descriptor)})
