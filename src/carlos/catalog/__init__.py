"""All that must outlive a box: members' declarations, and the status that boxes write back."""

from carlos.catalog.interface import ABSENT, Catalog, Change, Entry, ListAgain
from carlos.catalog.mirror import Mirror
from carlos.catalog.sqlite import SqliteCatalog
from carlos.catalog.typed import (
    Stored,
    commit_all,
    delete_all,
    entries_below,
    follow,
    list_all,
    load,
    load_all,
    until,
)

__all__ = [
    "ABSENT",
    "Catalog",
    "Change",
    "Entry",
    "ListAgain",
    "Mirror",
    "SqliteCatalog",
    "Stored",
    "commit_all",
    "delete_all",
    "entries_below",
    "follow",
    "list_all",
    "load",
    "load_all",
    "until",
]
