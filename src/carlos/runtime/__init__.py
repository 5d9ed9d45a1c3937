"""Turns a blueprint into processes, by the app contract."""

from carlos.runtime.environment import Environments
from carlos.runtime.interface import Runtime
from carlos.runtime.launches import Launches
from carlos.runtime.local import LocalRuntime
from carlos.runtime.templates import Templates

__all__ = ["Environments", "Launches", "LocalRuntime", "Runtime", "Templates"]
