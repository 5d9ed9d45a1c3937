"""This box's timer rows, and the times at which its sleepers asked to be woken."""

from carlos.registry.registry import Outlook, Registry, TimerChange

__all__ = ["Outlook", "Registry", "TimerChange"]
