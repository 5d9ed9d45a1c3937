"""The doors into an instance, its wake and sleep, and the sweep."""

from carlos.activator.activator import Activator, Closed, WakeFailed
from carlos.activator.crew import Crew
from carlos.activator.instance import Instance, Trial
from carlos.activator.lifecycle import Lifecycle
from carlos.activator.room import Admission
from carlos.activator.standings import Standings
from carlos.activator.sweeper import Sweeper
from carlos.activator.worker import Stay

__all__ = [
    "Activator",
    "Admission",
    "Closed",
    "Crew",
    "Instance",
    "Lifecycle",
    "Standings",
    "Stay",
    "Sweeper",
    "Trial",
    "WakeFailed",
]
