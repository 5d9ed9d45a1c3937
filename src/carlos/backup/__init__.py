"""The box as a whole and its store: its own copy, the drill, the disk budget and recovery."""

from carlos.backup.attachment import attach, chosen_store, refuse_anothers_store
from carlos.backup.box_copy import BoxCopy
from carlos.backup.budget import Budget
from carlos.backup.drill import Drills
from carlos.backup.recovery import recover

__all__ = [
    "BoxCopy",
    "Budget",
    "Drills",
    "attach",
    "chosen_store",
    "recover",
    "refuse_anothers_store",
]
