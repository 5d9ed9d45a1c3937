"""Which release each instance last ran, and what it failed to change to. Both outlive the box."""

import logging
from functools import cache

from carlos.catalog import Catalog, entries_below, keys
from carlos.core.errors import CarlosError
from carlos.core.records import Standing

log = logging.getLogger(__name__)

_NONE_YET = Standing()


class Standings:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._stored: dict[str, Standing] = {}

    async def load(self) -> None:
        parsed = cache(Standing.model_validate_json)  # an app's instances nearly all have the same
        async for entry in entries_below(self._catalog, keys.standing()):
            self._stored[entry.key.removeprefix(keys.standing())] = parsed(entry.value)

    def of(self, instance_id: str) -> Standing:
        return self._stored.get(instance_id, _NONE_YET)

    async def store(self, instance_id: str, standing: Standing) -> None:
        """A full disk must not prevent a start, so a failure here is only logged."""
        if self._stored.get(instance_id) != standing:
            self._stored.pop(instance_id, None)  # unknown, if this is cancelled
            try:
                await self._catalog.commit(puts={keys.standing(instance_id): standing})
            except CarlosError as error:
                log.error("cannot record the version of instance %s: %s", instance_id, error)
            else:
                self._stored[instance_id] = standing

    def adopt(self, instance_id: str, standing: Standing) -> None:
        self._stored[instance_id] = standing

    def forget(self, instance_id: str) -> None:
        self._stored.pop(instance_id, None)
