"""Each instance's data: parked, checked, saved to the store and brought back."""

from carlos.storage.custody import Custody
from carlos.storage.holding import Holding, Services, Shipping
from carlos.storage.local import ROTTED
from carlos.storage.replacer import Replaced
from carlos.storage.storage import Storage

__all__ = ["ROTTED", "Custody", "Holding", "Replaced", "Services", "Shipping", "Storage"]
