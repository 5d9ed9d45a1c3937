"""A store belongs to one box, which a marker at its top names."""

import json

from carlos.blobs import Store
from carlos.core.errors import CarlosError, Conflict
from carlos.system.formats import require_known_format

FORMAT = 1
MARKER = "store.json"


def is_unclaimed(store: Store, box_id: str | None) -> bool:
    """Refuses another box's store."""
    owner = owner_of(store)
    if owner not in (None, box_id):
        raise Conflict(
            f"the store {store} belongs to another box",
            "pass --recover with an empty --data to bring that box back, or choose another --store",
        )
    return owner is None


def owner_of(store: Store) -> str | None:
    if (content := store.get(MARKER)) is None:
        return None
    try:
        marker = json.loads(content)
        require_known_format(f"the store {store}", marker["format"], FORMAT)
        return str(marker["box"])
    except (ValueError, KeyError, TypeError):
        raise CarlosError(f"{MARKER} in {store} is damaged", "delete that one file") from None


def claim(store: Store, box_id: str) -> None:
    store.put(MARKER, json.dumps({"format": FORMAT, "box": box_id}).encode())
