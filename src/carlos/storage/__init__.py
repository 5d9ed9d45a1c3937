"""Each instance's data: parked, checked, saved to the store and brought back."""

from carlos.storage.holding import Holding, Services
from carlos.storage.local import ROTTED
from carlos.storage.replacer import Replaced
from carlos.storage.storage import Storage

__all__ = ["ROTTED", "Holding", "Replaced", "Services", "Storage"]
