"""Refuses the system calls that reach other processes of the same user, or go round a limit."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

from .kernel import call, forbid_new_privileges

# For each machine: its audit architecture, and its column in the numbers below.
_MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ERRNO, _KILL = 0x7FFF0000, 0x50000, 0x80000000
_X32 = 0x40000000
_PR_SET_SECCOMP, _FILTER = 22, 2
_NOT_ZERO = 0xFFFFFFFF


class Refusal(NamedTuple):
    numbers: tuple[int, int]
    when: tuple[int, int, int] | None = None  # an argument's place, a test and its value
    error: int = errno.EPERM


REFUSALS = (
    # These take a pid, where 0 is the caller.
    Refusal((302, 261), (0, _IF_ANY_BIT, _NOT_ZERO)),  # prlimit64
    Refusal((142, 118), (0, _IF_ANY_BIT, _NOT_ZERO)),  # sched_setparam
    Refusal((144, 119), (0, _IF_ANY_BIT, _NOT_ZERO)),  # sched_setscheduler
    Refusal((203, 122), (0, _IF_ANY_BIT, _NOT_ZERO)),  # sched_setaffinity
    Refusal((314, 274), (0, _IF_ANY_BIT, _NOT_ZERO)),  # sched_setattr
    Refusal((141, 140), (0, _IF_ANY_BIT, _NOT_ZERO)),  # setpriority, of a group or a user
    Refusal((141, 140), (1, _IF_ANY_BIT, _NOT_ZERO)),  # and of another process
    Refusal((251, 30)),  # ioprio_set
    # The user's keyrings.
    Refusal((248, 217)),  # add_key
    Refusal((249, 218)),  # request_key
    Refusal((250, 219)),  # keyctl
    # Landlock's rules for TCP miss these, which can stand in for it.
    Refusal((41, 198), (0, _IF_EQUAL, 43), errno.EAFNOSUPPORT),  # socket: AF_SMC
    Refusal((41, 198), (2, _IF_EQUAL, 256), errno.EPROTONOSUPPORT),  # IPPROTO_SMC
    Refusal((41, 198), (2, _IF_EQUAL, 262), errno.EPROTONOSUPPORT),  # IPPROTO_MPTCP
    Refusal((425, 425), None, errno.ENOSYS),  # io_uring_setup, which this filter cannot see into
    # clone3 can start a child in another cgroup, unseen by Landlock. libc falls back on clone.
    Refusal((435, 435), None, errno.ENOSYS),
    # AF_VSOCK leads out of a network namespace, to the machine's own services and its hypervisor.
    Refusal((41, 198), (0, _IF_EQUAL, 40), errno.EAFNOSUPPORT),
    # These would fill the disk in an instant, before the box could notice. libc writes instead.
    Refusal((285, 47), (1, _IF_EQUAL, 0), errno.EOPNOTSUPP),  # fallocate
    Refusal((285, 47), (1, _IF_EQUAL, 1), errno.EOPNOTSUPP),  # beyond the file's end
    Refusal((285, 47), (1, _IF_ANY_BIT, 0xD0), errno.EOPNOTSUPP),  # to zero or unshare a range
    *(Refusal((16, 29), (1, _IF_EQUAL, 0x40305800 + n), errno.EOPNOTSUPP) for n in (40, 42, 57)),
)


def program(refusals: Iterable[Refusal] = REFUSALS) -> bytes:
    """The filter as BPF code. Empty on a machine whose call numbers are not known here."""
    if (machine := _MACHINES.get(os.uname().machine)) is None:
        return b""
    architecture, column = machine
    # Each step: what to do, how many to skip if true and if false, and a value.
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 0, 2, architecture), (_LOAD, 0, 0, 0)]
    steps += [(_IF_ANY_BIT, 0, 1, _X32), (_RETURN, 0, 0, _KILL)]
    for numbers, when, error in refusals:
        test = [(_LOAD, 0, 0, 16 + 8 * when[0]), (when[1], 0, 1, when[2])] if when else []
        steps += [(_LOAD, 0, 0, 0), (_IF_EQUAL, 0, len(test) + 1, numbers[column]), *test]
        steps.append((_RETURN, 0, 0, _ERRNO | error))
    return b"".join(struct.pack("HBBI", *step) for step in (*steps, (_RETURN, 0, 0, _ALLOW)))


def install(code: bytes) -> None:
    if code:
        held = ctypes.create_string_buffer(code)
        forbid_new_privileges()
        description = struct.pack("HP", len(code) // 8, ctypes.addressof(held))
        call("prctl", _PR_SET_SECCOMP, _FILTER, description)
