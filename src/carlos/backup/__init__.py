"""The box as a whole and its store: its own copy, the drill, the disk budget and recovery."""

from carlos.backup.attachment import attach, chosen_store, refuse_anothers_store
from carlos.backup.box_copy import BoxCopy, StoreCopy
from carlos.backup.fleet_copy import FleetCopy
from carlos.backup.importing import Imported, import_box
from carlos.backup.meters import Meters
from carlos.backup.recovery import recover, recover_fleet
from carlos.backup.stock import Stock

__all__ = [
    "BoxCopy",
    "FleetCopy",
    "Imported",
    "Meters",
    "Stock",
    "StoreCopy",
    "attach",
    "chosen_store",
    "import_box",
    "recover",
    "recover_fleet",
    "refuse_anothers_store",
]
