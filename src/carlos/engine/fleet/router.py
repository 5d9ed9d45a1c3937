"""Routes a request in a fleet: to one of this box's instances, or on to the box that owns it.

A box learns of an owner only from that owner's own commit, so each hop leads to a newer view, and a
request cannot go round in a circle.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from carlos.base.http.upstream import Tls, Upstream
from carlos.base.tasks import Tasks
from carlos.db.catalog.declarations import Declarations
from carlos.engine.app_process import OpenRequest
from carlos.engine.fleet.calls import DEATH_SHOWS_WITHIN
from carlos.engine.fleet.link import BOX_ITSELF, link_name
from carlos.engine.fleet.membership import Fleet
from carlos.engine.fleet.view import Peer
from carlos.engine.instances import Instances
from carlos.model.addresses import Address
from carlos.model.errors import Closed, NotFound, Unavailable
from carlos.model.fleet import LEASE
from carlos.model.lifecycle import UNCOUNTED

OWNER_FOUND_WITHIN = 60
_LINKS_KEPT = 30


class Route:
    """The connections to one other box, and the requests that are open on them."""

    def __init__(self, upstream: Upstream, closed: asyncio.Event) -> None:
        self.upstream = upstream
        self.closed = closed
        self.hops: set[Hop] = set()

    def cut(self) -> None:
        self.upstream.close()
        for hop in list(self.hops):
            if hop.on_cut:
                hop.on_cut()


class Hop:
    """A request that is passed to another box. The edge treats it like any open request."""

    __slots__ = ("_route", "on_cut", "sent", "upstream")
    mark = UNCOUNTED
    version = b""  # the owner has added its own

    def __init__(self, route: Route) -> None:
        self._route = route
        self.upstream = route.upstream
        self.on_cut: Callable[[], None] | None = None
        self.sent = 0
        route.hops.add(self)

    def leave(self) -> None:
        self._route.hops.discard(self)

    def confirmation(self) -> None:
        """The owner has held the response already."""

    async def process_died(self) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._route.closed.wait(), DEATH_SHOWS_WITHIN)
        return self._route.closed.is_set()


class Stranded(Unavailable):
    """An instance's latest data is on a box that has stopped, so no other box may take it."""

    code = "stranded"


class Router:
    def __init__(self, fleet: Fleet, instances: Instances, mirror: Declarations) -> None:
        self._fleet = fleet
        self._instances = instances
        self._mirror = mirror
        self._routes: dict[Peer, Route] = {}
        self._tasks = Tasks()
        self.files = instances.files  # those of another box's instance come from that box
        self.log_request = instances.log_request  # and that box logs its requests

    async def visit(
        self, host: str, target: bytes, user_agent: bytes, method: bytes
    ) -> OpenRequest | Hop:
        while True:
            if host not in self._instances.routes:
                instance_id = self._id_at(host)
                if peer := self._other_owner(instance_id) or await self.locate(instance_id):
                    return Hop(self._route_to(peer))
            try:
                return await self._instances.visit(host, target, user_agent, method)
            except Closed:
                if host in self._instances.routes or host not in self._mirror.hosts:
                    raise  # otherwise it is on its route to another box

    def sidecar(self, host: str) -> OpenRequest | Hop:
        if host in self._instances.routes:
            return self._instances.sidecar(host)
        if peer := self._other_owner(self._id_at(host)):
            return Hop(self._route_to(peer))
        raise Unavailable("it is between two boxes")

    async def locate(self, instance_id: str) -> Peer | None:
        """The box that owns an instance, once one does.

        None if this box owns it, or if it is being deleted.
        """
        try:
            async with asyncio.timeout(OWNER_FOUND_WITHIN):
                while not self._is_here(instance_id) and self._mirror.is_living(instance_id):
                    if peer := self._other_owner(instance_id):
                        return peer
                    if box := self._fleet.view.waits_for(instance_id):
                        raise Stranded(
                            f"its data is on box {box.name}, which has stopped",
                            "see `carlos fleet list`",
                        )
                    await self._fleet.view.changed.wait()
        except TimeoutError:
            raise Unavailable("no box has taken it", "see `carlos fleet list`") from None
        return None

    @asynccontextmanager
    async def running(self, timeout: float) -> AsyncIterator[None]:
        """On leaving this block, wait up to `timeout` for requests open on other boxes."""
        try:
            yield
        finally:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while self._fleet.lease.holds() and any(r.hops for r in self._routes.values()):
                        await asyncio.sleep(0.05)
            await self._tasks.cancel()

    def _id_at(self, host: str) -> str:
        if (record := self._mirror.hosts.get(host)) is None:
            raise NotFound(f"no instance at {host}")
        return record.id

    def _is_here(self, instance_id: str) -> bool:
        instance = self._instances.living.get(instance_id)
        return instance is not None and instance.record.host in self._instances.routes

    def _other_owner(self, instance_id: str) -> Peer | None:
        peer = self._fleet.view.owner_of(instance_id)
        return peer if peer and peer.name != self._fleet.me.name else None

    def _route_to(self, peer: Peer) -> Route:
        if (route := self._routes.get(peer)) is None:
            address = Address.parse(self._fleet.view.boxes[peer.name].address)
            upstream = Upstream(
                address,
                tls=Tls(self._fleet.link.client, link_name(peer.presence.record.disk)),
                keeps_alive=True,
                backlog_wait=LEASE,  # a box that reloads accepts nothing meanwhile
                moment=_LINKS_KEPT,
                idle_life=_LINKS_KEPT,
            )
            route = self._routes[peer] = Route(upstream, peer.gone)
            self._tasks.spawn(self._close_when_gone(peer, route), f"the link to box {peer.name}")
        return route

    async def _close_when_gone(self, peer: Peer, route: Route) -> None:
        """Cut a route once its box has left the fleet. A frozen box never closes a connection."""
        try:
            await peer.gone.wait()
        finally:
            del self._routes[peer]
            route.cut()


class LinkDoors:
    """What another box can reach: any instance, and this box's API."""

    def __init__(self, router: Router, api_socket: str) -> None:
        self._router = router
        self._to_api = Route(Upstream(api_socket), asyncio.Event())
        self.sidecar = router.sidecar
        self.files = router.files
        self.log_request = router.log_request

    async def visit(
        self, host: str, target: bytes, user_agent: bytes, method: bytes
    ) -> OpenRequest | Hop:
        if host == BOX_ITSELF:
            return Hop(self._to_api)
        return await self._router.visit(host, target, user_agent, method)
