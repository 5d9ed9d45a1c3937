"""Keeps local copies within `--disk-budget`, by dropping those that have slept longest."""

import logging
from typing import NoReturn

from carlos.base.tasks import Wakeup, in_thread, repeat
from carlos.engine.instance import Instance
from carlos.engine.instances import Instances
from carlos.model.errors import CarlosError
from carlos.model.instance.messages import Evict, Save
from carlos.model.times import MINUTE

log = logging.getLogger(__name__)


async def keep_disk_budget(instances: Instances, most_bytes: int) -> NoReturn:
    async def enforce() -> float:
        owned = list(instances.owned.values())
        excess = sum(instance.state.size for instance in owned) - most_bytes
        if excess > 0:
            sleepers = [one for one in owned if one.state.size and one.state.is_safe]
            for instance in await in_thread(sorted, sleepers, key=_parked_at):
                excess -= await _try_to_evict(instance)
                if excess <= 0:
                    break
        return 5 * MINUTE

    instances.on_saved.append((wakeup := Wakeup()).set)
    await repeat(enforce, wakeup, "the disk budget")


def _parked_at(instance: Instance) -> float:
    return instance.data.local.parked_at()


async def _try_to_evict(instance: Instance) -> int:
    """Verify a sleeper's snapshot, and drop its local copy. Returns the bytes freed."""
    try:
        if instance.state.is_safe and (verified := await instance.ask(Save(None, reads_back=True))):
            return int(await instance.ask(Evict(verified)))
    except CarlosError as error:
        log.warning("%s: its local copy stays: %s", instance.record.host, error)
    return 0
