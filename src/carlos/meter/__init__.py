"""What each instance used: its awake time by cause, and its wakes, requests and egress."""

from carlos.meter.meter import Meter, Usage
from carlos.meter.tally import Tally

__all__ = ["Meter", "Tally", "Usage"]
