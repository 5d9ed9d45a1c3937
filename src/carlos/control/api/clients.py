"""Where a request to the API or the console really comes from."""

from collections.abc import Sequence
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from carlos.model.addresses import Network


class NamingClients:
    def __init__(self, app: ASGIApp, trusted_proxies: Sequence[Network]) -> None:
        self._app = app
        self._trusted = trusted_proxies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        peer = scope["client"][0] if scope["client"] else None  # None: the box's own Caddy
        if peer is None or any(ip_address(peer) in network for network in self._trusted):
            forwarded = Headers(scope=scope).get("x-forwarded-for", "")
            peer = forwarded.rpartition(",")[2].strip()[:64] or peer
        scope.setdefault("state", {})["client"] = peer or "unknown"
        await self._app(scope, receive, send)
