"""Calls that Python has no function for, or that some builds of it leave out."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)
NEW_USERS, NEW_MOUNTS, NEW_IPC = 0x10000000, 0x20000, 0x08000000
NEW_PROCESSES, NEW_NETWORK = 0x20000000, 0x40000000
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_CAP_DAC_OVERRIDE = 1
_CAPABILITY_VERSION_3 = 0x20080522
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1


def call(function: str, *arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := getattr(libc, function)(*words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def pidfd_open(pid: int) -> int:
    return call("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(handle: int, number: int) -> None:
    call("syscall", _PIDFD_SEND_SIGNAL, handle, number, None, 0)


def memfd_create(name: str) -> int:
    return call("memfd_create", name.encode(), _MFD_CLOEXEC)


def forbid_new_privileges() -> None:
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def drop_capabilities() -> None:
    """Drop every capability. With new privileges forbidden, not even root gets them back."""
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    call("capset", ctypes.addressof(header), bytes(24))


def make_children_heed_modes() -> None:
    """Keep this process's children from writing to read-only files, even as root."""
    if os.geteuid() == 0:
        libc.prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0)
