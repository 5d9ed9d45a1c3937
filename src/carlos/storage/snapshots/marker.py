"""A store belongs to one box, which a marker at its top names."""

import json
from typing import NamedTuple

from carlos.base.files import require_known_format
from carlos.model.errors import CarlosError
from carlos.storage.store import MARKER, Store

FORMAT = 1


class Owner(NamedTuple):
    box: str
    epoch: int


def owner_of(store: Store) -> Owner | None:
    if (content := store.get(MARKER)) is None:
        return None
    try:
        marker = json.loads(content)
        require_known_format(f"the store {store}", marker["format"], FORMAT)
        return Owner(str(marker["box"]), int(marker["epoch"]))
    except (ValueError, KeyError, TypeError):
        raise CarlosError(f"{MARKER} in {store} is damaged", "delete that one file") from None


def claim(store: Store, owner: Owner) -> None:
    store.put(MARKER, json.dumps({"format": FORMAT, **owner._asdict()}).encode())
