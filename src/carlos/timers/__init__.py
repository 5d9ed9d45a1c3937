"""Timer rows, their status objects, and the control socket on which apps set one-shots."""

from carlos.timers.control import ControlSockets
from carlos.timers.timers import Timers

__all__ = ["ControlSockets", "Timers"]
