"""What the processes that a box starts may not inherit from it."""

import ctypes
import os

_PR_CAPBSET_DROP = 24
_CAP_DAC_OVERRIDE = 1


def make_children_heed_modes() -> None:
    """Root writes to read-only files. After this the box still can, and what it starts cannot."""
    if os.geteuid() == 0:
        ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0)
