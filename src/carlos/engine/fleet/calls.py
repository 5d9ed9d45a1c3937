"""Requests to another box's API, over the link."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, NoReturn, TypeVar

from carlos.base.tasks import first_of
from carlos.engine.fleet.link import BOX_ITSELF, LinkKeys, link_name
from carlos.engine.fleet.view import FleetView, Peer
from carlos.model.errors import Unavailable
from carlos.model.fleet import LEASE

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")

PEER_HEADER = "x-carlos-peer"
DEATH_SHOWS_WITHIN = LEASE + 5


class Gone(Unavailable):
    def __init__(self, peer: Peer) -> None:
        super().__init__(f"box {peer.name} left the fleet before it had answered", "try again")


class Unreachable(Unavailable):
    def __init__(self, peer: Peer, address: str, reason: str) -> None:
        super().__init__(
            f"cannot reach box {peer.name} at {address}: {reason or 'it hung up'}",
            "unless it is stopping, check its --advertise and the firewall",
        )


class Calls:
    def __init__(self, view: FleetView, link: LinkKeys) -> None:
        import httpx  # here, so that a single box never pays for it

        self._no_answer = httpx.TransportError, OSError
        self._view = view
        self._own_headers = [
            (b"host", BOX_ITSELF.encode()),
            (PEER_HEADER.encode(), link.password.encode()),
        ]
        self._http = httpx.AsyncClient(
            verify=link.client,
            trust_env=False,
            timeout=httpx.Timeout(None, connect=DEATH_SHOWS_WITHIN),
            limits=httpx.Limits(max_connections=None),
        )

    async def call(
        self,
        peer: Peer,
        method: str,
        target: bytes,
        headers: Sequence[tuple[bytes, bytes]],
        content: bytes | AsyncIterable[bytes],
        read: Callable[["httpx.Response"], Awaitable[T]],
    ) -> T:
        """Send a request to another box, and return what `read` makes of the response.

        Raises Gone if that box leaves the fleet, and Unreachable if it stays but does not answer.
        """
        address = self._view.boxes[peer.name].address

        async def exchange() -> T:
            url, sent = f"https://{address}", [*headers, *self._own_headers]
            # In a URL, the target's /../ would lead to another route.
            more = {"target": target, "sni_hostname": link_name(peer.presence.record.disk)}
            try:
                async with self._http.stream(
                    method, url, headers=sent, content=content, extensions=more
                ) as answer:
                    return await read(answer)
            except self._no_answer as error:
                await asyncio.sleep(DEATH_SHOWS_WITHIN)
                raise Unreachable(peer, address, str(error)) from None

        async def departure() -> NoReturn:
            await peer.gone.wait()
            raise Gone(peer)

        return await first_of(exchange(), departure())

    async def close(self) -> None:
        await self._http.aclose()
