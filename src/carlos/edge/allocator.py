"""Tuning of the C allocator, for a process that streams large bodies."""

import ctypes

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MIB = 1024 * 1024


def keep_buffers_on_the_heap() -> None:
    """Call once at start-up. It affects the whole process, and does nothing without glibc.

    By default glibc hands each freed read buffer back to the kernel, and the next read pays for
    page faults all over again.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, 4 * _MIB)
        mallopt(_M_TRIM_THRESHOLD, 32 * _MIB)
        mallopt(_M_ARENA_MAX, 1)  # or each thread's heap would keep that much of its own


def return_free_memory() -> None:
    """A start-up or a report reads far more than it keeps."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
