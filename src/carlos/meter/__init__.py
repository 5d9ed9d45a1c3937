"""What each instance used, for usage and bills, and its recent history, for replays."""

from carlos.meter.history import read_histories
from carlos.meter.meter import Meter, Usage
from carlos.meter.tally import Tally

__all__ = ["Meter", "Tally", "Usage", "read_histories"]
