"""Turns a blueprint into processes, by the app contract."""

from carlos.runtime.environment import Environments
from carlos.runtime.interface import Runtime
from carlos.runtime.local import LocalRuntime

__all__ = ["Environments", "LocalRuntime", "Runtime"]
