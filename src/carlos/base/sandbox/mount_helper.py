"""Makes an instance's directories writable in the view of one child of a template.

What Landlock confines cannot mount, so the box runs this beside each template. Its standard input
is its socket to the box. It is told the template's pid and what to hide from each child, and then
a child and its paths at a time. It answers each of those with what went wrong, if anything.
"""

import marshal
import os
import socket

from . import kernel, mounts

LONGEST_MESSAGE = 16 * 1024


def main() -> None:
    try:
        _serve(socket.socket(fileno=0))
    finally:
        os._exit(0)  # printing a traceback imports modules, perhaps from a child's view


def _serve(orders: socket.socket) -> None:
    processes = os.open("/proc", os.O_PATH)  # the one in the template's view is read-only
    if not (message := orders.recv(LONGEST_MESSAGE)):
        return
    pid, covered = marshal.loads(message)
    template = kernel.pidfd_open(pid)
    mounts.enter(template, with_its_users=True)
    while message := orders.recv(LONGEST_MESSAGE):
        child, paths = marshal.loads(message)
        try:
            mounts.keep_ids(str(child), os.geteuid(), os.getegid(), processes)
            mounts.make_writable_for(child, paths, covered)
        except OSError as error:
            orders.send(marshal.dumps(str(error)))
        else:
            orders.send(marshal.dumps(None))
        mounts.enter(template)
