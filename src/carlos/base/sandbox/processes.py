"""A process namespace for each launch, in which no other launch's processes exist.

The launch is not the namespace's first process, because the kernel would then ignore its SIGTERM,
and kill its children the moment it exits. That place goes to a `sleep`, which the box ends last.
"""

import os
import select
import signal
from contextlib import suppress
from typing import NoReturn

from . import mounts
from .kernel import NEW_MOUNTS, NEW_PROCESSES, call, pidfd_open

FIRST_OF = "CARLOS_FIRST_PROCESS_OF"  # in that process's environment, with its launch's marker
_PR_SET_CHILD_SUBREAPER = 36
_WITHOUT_PRIVILEGES = 0b1110  # nosuid, nodev and noexec


def adopt_orphans() -> None:
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def move_to_own_namespace(marker: str, line: int) -> int:
    """Make a namespace, and return in a child there, with the outer pid of its first process.

    The child is forked only once a byte comes on `line`, so that a namespace can be made ahead of
    its launch and the launch's start time still be true. This process then exits, and orphans it.
    """
    call("unshare", NEW_PROCESSES)
    until_ready, held = os.pipe()
    if (first := os.fork()) == 0:
        _be_first(marker)
    os.close(held)
    os.read(until_ready, 1)
    os.close(until_ready)
    until_ended = pidfd_open(first)
    if until_ended in select.select([line, until_ended], [], [])[0] or not os.read(line, 1):
        os.kill(first, signal.SIGKILL)
        os.wait()
        os._exit(0)
    os.close(until_ended)
    if os.fork():
        os._exit(0)
    return first


def show_own() -> None:
    """Have /proc show only what this process may trace, and so no other child of its template."""
    call("unshare", NEW_MOUNTS)
    call("mount", b"proc", b"/proc", b"proc", _WITHOUT_PRIVILEGES, b"hidepid=ptraceable")


def _be_first(marker: str) -> NoReturn:
    try:
        # Launches share files, in which equal pids would pass for the same process.
        with suppress(OSError):
            start = 1000 + int(marker[:8], 16) % 30000
            mounts.write("/proc/sys/kernel/ns_last_pid", str(start))
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that orphans leave no zombies
        os.closerange(0, 256)
        environment = {FIRST_OF: marker, "PATH": f"{os.defpath}:{os.environ.get('PATH')}"}
        os.execvpe("sleep", ["sleep", "2147483647"], environment)
    finally:
        os._exit(1)


def main() -> None:
    """Try the namespaces, because some systems refuse one only partway. Prints each that works."""
    if (child := os.fork()) == 0:
        mounts.freeze_all()
        os.write(1, b"mounts ")
        os._exit(0)
    os.waitpid(child, 0)
    mounts.take_own_users()
    call("unshare", NEW_PROCESSES)
    if os.fork() == 0:
        show_own()
        mounts.freeze_all()
        os.write(1, b"processes ")
        os._exit(0)
    os.wait()
