"""Delivers due timers, straight to the instance and never through the edge."""

from carlos.ticks.runner import Runner

__all__ = ["Runner"]
