"""Runs slirp4netns for a gateway. It parses what apps send, so it is confined too.

The arguments are the program, the descriptors of the gateway and its user namespace, and that of a
pipe whose end ends it.
"""

import os
import resource
import sys

from . import kernel, landlock, mounts
from .network_helper import ADDRESSES, MTU, TAP

_READ = ("/usr", "/lib", "/lib64", "/nix/store", "/etc/ld.so.cache", "/proc")
_MOST_CONNECTIONS = 16384


def main() -> None:
    program, gateway, users, until_closed = sys.argv[2:]
    most = min(_MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    mounts.write("/proc/self/oom_score_adj", "500")  # its buffers are in no app's cgroup
    program = os.path.realpath(program)
    beside = os.path.join(os.path.dirname(os.path.dirname(program)), "lib")
    landlock.restrict([*_READ, program, beside], ["/dev/net/tun", "/dev/null"], None)
    kernel.drop_capabilities()
    options = [f"--cidr={ADDRESSES}", f"--mtu={MTU}", f"--exit-fd={until_closed}"]
    options += ["--disable-host-loopback", "--disable-dns", "--enable-seccomp"]
    options += ["--netns-type=path", f"--userns-path=/proc/self/fd/{users}"]
    os.execve(program, [program, *options, f"/proc/self/fd/{gateway}", TAP], {})
