"""Two network namespaces: one for a box and its test, and one for a host that has a name.

Nothing leads out of them. The box runs there as a user who is not root, with what the systemd unit
would give it.
"""

import os
import socket
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from carlos.base.files import remove_if_empty
from carlos.base.sandbox import kernel, mounts, netlink

NAME, HOST, BOX = "host.example", "198.51.100.1", "198.51.100.2"
NAME_SERVER = "127.0.0.53"  # as with systemd-resolved
USER = 54321
ROOT = Path(__file__).parents[2]


@contextmanager
def small_internet():
    """This thread, and all that it starts, is in the box's namespace. Yields the host's port."""
    with ExitStack() as stack:

        def here():
            return stack.enter_context(Path("/proc/thread-self/ns/net").open("rb")).fileno()

        stack.callback(kernel.call, "setns", here(), kernel.NEW_NETWORK)
        kernel.call("unshare", kernel.NEW_NETWORK)
        of_the_box = here()
        kernel.call("unshare", kernel.NEW_NETWORK)
        netlink.send(netlink.pair("link", "link", of_the_box, b"\x02tests", 1500))
        _set_up(HOST, BOX)
        host = stack.enter_context(socket.create_server((HOST, 0)))
        kernel.call("setns", of_the_box, kernel.NEW_NETWORK)
        _set_up(BOX, HOST)
        names = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        names.bind((NAME_SERVER, 53))
        for serve, sock in ((_greet, host), (_resolve, names)):
            threading.Thread(target=serve, args=[sock], daemon=True).start()
        yield host.getsockname()[1]


def _set_up(own, other):
    link = socket.if_nametoindex("link")
    loopback = netlink.up(socket.if_nametoindex("lo"))
    netlink.send(loopback, netlink.up(link), netlink.address(link, own), netlink.route(other, link))


def _greet(listener):
    with suppress(OSError):
        while True:
            with listener.accept()[0] as caller:
                caller.send(b"hello from outside")


def _resolve(sock):
    with suppress(OSError):
        while True:
            query, asker = sock.recvfrom(512)
            question = query[12 : query.index(b"\0", 12) + 5]
            is_known = question == b"\4host\7example\0\0\1\0\1"
            head = query[:2] + b"\x81\x80\0\1\0" + bytes([is_known]) + bytes(4)
            answer = b"\xc0\x0c\0\1\0\1\0\0\0\1\0\4" + socket.inet_aton(HOST)
            sock.sendto(head + question + answer * is_known, asker)


@contextmanager
def as_a_user(directory, homes):
    """Yields the command that runs carlos as the user, to whom `directory` then belongs.

    It gets a cgroup in each of `homes`.
    """
    (directory / "resolv.conf").write_text(f"nameserver {NAME_SERVER}\n")
    cgroups = [home / directory.name for home in homes]
    for cgroup in cgroups:
        cgroup.mkdir()
    try:
        for path in (one for top in (directory, *cgroups) for one in (top, *top.rglob("*"))):
            os.chown(path, USER, USER)
        code = f"import sys; sys.path.append({str(ROOT)!r}); import {__name__} as m; m.become()"
        yield [sys.executable, "-c", code, str(directory), ":".join(map(str, cgroups))]
    finally:
        for cgroup in cgroups:
            remove_if_empty(cgroup / "box")
            cgroup.rmdir()


def become():
    """The mounts are this process's alone. They are those of a machine that has udev."""
    directory, cgroups, *arguments = sys.argv[1:]
    for cgroup in cgroups.split(":"):
        Path(cgroup, "cgroup.procs").write_text("0")
    kernel.call("unshare", kernel.NEW_MOUNTS)
    kernel.call("mount", None, b"/", None, 0x44000, None)  # recursively private
    kernel.call(
        "mount", f"{directory}/resolv.conf".encode(), b"/etc/resolv.conf", None, 0x1000, None
    )
    tun = Path("/dev/net/tun").stat()
    kernel.call("mount", b"tmpfs", b"/dev/net", b"tmpfs", 0, b"mode=755")
    os.mknod("/dev/net/tun", tun.st_mode, tun.st_rdev)
    Path("/dev/net/tun").chmod(0o666)
    needed = [ROOT, Path(sys.prefix), Path(sys.base_prefix)]
    closed = {one for path in needed for one in path.parents if not one.stat().st_mode & 1}
    mounts.arrange(map(str, sorted(closed)[:1]), [], map(str, needed) if closed else [])
    os.setgroups([])
    os.setgid(USER)
    os.setuid(USER)
    os.execv(sys.executable, [sys.executable, "-m", "carlos", *arguments])
