"""The doors into an instance, its wake and sleep, and the sweep."""

from carlos.activator.activator import Activator, Closed, WakeFailed
from carlos.activator.instance import Instance
from carlos.activator.lifecycle import Lifecycle
from carlos.activator.runtime import LocalRuntime, Runtime
from carlos.activator.sweeper import Sweeper

__all__ = [
    "Activator",
    "Closed",
    "Instance",
    "Lifecycle",
    "LocalRuntime",
    "Runtime",
    "Sweeper",
    "WakeFailed",
]
