"""Requests to another box's API, over the link."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from typing import NoReturn, TypeVar

import httpx

from carlos.core.errors import Unavailable
from carlos.core.fleet import LEASE
from carlos.fleet.link import BOX_ITSELF, Link
from carlos.fleet.roster import Peer, Roster
from carlos.system.tasks import first_of

T = TypeVar("T")

PEER_HEADER = "x-carlos-peer"
DEATH_SHOWS_WITHIN = LEASE + 5


class Gone(Unavailable):
    def __init__(self, peer: Peer) -> None:
        super().__init__(f"box {peer.name} left the fleet before it had answered", "try again")


class Calls:
    def __init__(self, roster: Roster, link: Link) -> None:
        self._roster = roster
        self._own_headers = {"host": BOX_ITSELF, PEER_HEADER: link.password}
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
        target: str,
        headers: Mapping[str, str],
        content: bytes | AsyncIterable[bytes],
        read: Callable[[httpx.Response], Awaitable[T]],
    ) -> T:
        """Raises Gone, or Unavailable for a box that keeps its lease and cannot be reached."""
        address = self._roster.members[peer.name].address

        async def exchange() -> T:
            url, sent = f"https://{address}{target}", {**headers, **self._own_headers}
            try:
                async with self._http.stream(method, url, headers=sent, content=content) as answer:
                    return await read(answer)
            except (httpx.TransportError, OSError) as error:
                await asyncio.sleep(DEATH_SHOWS_WITHIN)
                message = f"cannot reach box {peer.name} at {address}: {error}"
                raise Unavailable(message, "check its --advertise, and the firewall") from None

        async def departure() -> NoReturn:
            await peer.gone.wait()
            raise Gone(peer)

        return await first_of(exchange(), departure())

    async def close(self) -> None:
        await self._http.aclose()
