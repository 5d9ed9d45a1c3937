"""Landlock: a thread gives up, for itself and its children, all but the listed access."""

import os
import struct
from collections.abc import Iterable
from functools import cache

from .kernel import call, forbid_new_privileges, libc

OLDEST_ABI = 2  # the first refuses every rename between directories
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PATH_RULE, _PORT_RULE = 1, 2
_PATH = struct.Struct("=Qi").pack

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 1 << 1, 1 << 2, 1 << 3
_MAKE_DEVICES = 1 << 6 | 1 << 11
_TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = 1 << 14, 1 << 15, 1 << 16
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | _RESOLVE_UNIX
_BIND_TCP = 1
_SIGNALS_AND_ABSTRACT_SOCKETS = 0b11
_FILE_RIGHTS_BY_ABI = {2: 14, 3: 15, 5: 16, 9: 17}  # how many of the lowest bits it knows


@cache
def abi() -> int:
    """The kernel's Landlock version, or 0 if it has none."""
    try:
        return call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def restrict(read: Iterable[str], write: Iterable[str], ports: Iterable[int] | None = ()) -> None:
    """Confine this thread to these paths, and to listening on `ports` (None: any).

    A missing path is skipped.
    """
    known = (1 << max(bits for since, bits in _FILE_RIGHTS_BY_ABI.items() if since <= abi())) - 1
    network = _BIND_TCP if abi() >= 4 and ports is not None else 0
    handled = struct.pack("QQQ", known, network, _SIGNALS_AND_ABSTRACT_SOCKETS * (abi() >= 6))
    ruleset = call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    try:
        for paths, rights in ((read, _READ), (write, known & ~_MAKE_DEVICES)):
            for path in paths:
                _allow(ruleset, path, rights)
        for port in ports or () if network else ():
            call("syscall", _ADD_RULE, ruleset, _PORT_RULE, struct.pack("QQ", network, port), 0)
        forbid_new_privileges()
        call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    """Add a rule for one path. This runs many times in each wake, so it makes few calls."""
    try:
        place = os.open(path, os.O_PATH)
    except (FileNotFoundError, PermissionError, NotADirectoryError):
        return
    try:
        if libc.syscall(_ADD_RULE, ruleset, _PATH_RULE, _PATH(rights, place), 0):  # not a directory
            call("syscall", _ADD_RULE, ruleset, _PATH_RULE, _PATH(rights & _OF_A_FILE, place), 0)
    finally:
        os.close(place)
