"""This box's lease, and the deadline after which it must assume that it has lost it."""

import asyncio
from contextlib import suppress

from carlos.base.machine import since_boot
from carlos.base.process.watchdog import Watchdog
from carlos.base.tasks import first_of
from carlos.db.catalog.gateway import Gateway
from carlos.model.errors import CarlosError
from carlos.model.fleet import LEASE, LEASE_MARGIN

_RENEWED_EVERY = 1


class Lease:
    def __init__(self, gateway: Gateway, watchdog: Watchdog) -> None:
        self._gateway = gateway
        self._watchdog = watchdog
        self._deadline = 0.0
        self.id = 0

    def holds(self) -> bool:
        """Whether the lease is certainly still valid. Once this is false, it stays false."""
        return since_boot() < self._deadline

    async def take(self) -> None:
        asked_at = since_boot()
        self.id = int((await self._gateway.call("lease/grant", {"TTL": LEASE}))["ID"])
        self._allow_until(asked_at + LEASE - LEASE_MARGIN)

    async def take_over(self, lease_id: int) -> bool:
        """Go on with the lease that this box had before a reload, if that is still valid."""
        asked_at = since_boot()
        if "TTL" not in await self._gateway.call("lease/keepalive", {"ID": lease_id}):
            return False
        self.id = lease_id
        self._allow_until(asked_at + LEASE - LEASE_MARGIN)
        return True

    async def keep(self) -> None:
        """Keep renewing the lease, and return once it is lost."""
        await first_of(self._renew(), self._run_out())
        self._allow_until(0)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_RENEWED_EVERY)
            asked_at = since_boot()  # etcd starts counting later, so this errs on the safe side
            with suppress(CarlosError):
                answer = await self._gateway.call("lease/keepalive", {"ID": self.id})
                if "TTL" not in answer or not self.holds():
                    return
                self._allow_until(asked_at + LEASE - LEASE_MARGIN)

    async def _run_out(self) -> None:
        while self.holds():
            await asyncio.sleep(min(1, self._deadline - since_boot()))

    def _allow_until(self, deadline: float) -> None:
        self._deadline = deadline
        self._watchdog.allow_until(deadline)


async def revoke(gateway: Gateway, lease_id: int) -> None:
    with suppress(CarlosError):  # the lease then runs out by itself
        await gateway.call("lease/revoke", {"ID": lease_id})


async def until_ended(gateway: Gateway, lease_id: int) -> None:
    """Waits for another box's lease to run out, unless that box is seen to renew it."""
    began = since_boot()
    while True:
        waited = since_boot() - began
        left = int((await gateway.call("lease/timetolive", {"ID": lease_id})).get("TTL", 0))
        if left < 0 or (left and left + waited > LEASE + _RENEWED_EVERY):
            return
        await asyncio.sleep(_RENEWED_EVERY / 4)
