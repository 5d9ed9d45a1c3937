"""A launched process, and the socket or port on which it answers."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from carlos import __version__
from carlos.process.interface import Place, Process
from carlos.wire import Reply, Upstream, UpstreamError, fetch


class SocketServer:
    def __init__(
        self,
        process: Process,
        place: Place,
        kind: str,
        site_headers: Mapping[str, str],
        token: str,
        on_stopped: Callable[[], None],
    ) -> None:
        self.process = process
        self.place = place
        self.kind = kind
        self.last_probe: int | None = None
        self.upstream = Upstream(str(place.socket))
        # Some runtimes take "localhost" for ::1.
        hosts = ("127.0.0.1", "::1")
        self._others = [Upstream((host, place.port)) for host in hosts] if place.port else []
        self._headers = {**site_headers, "User-Agent": f"carlos-probe/{__version__}"}
        self._token = token
        self._on_stopped = on_stopped

    async def probe(self, path: str) -> int:
        """Whichever address answers first is used from then on."""
        for upstream in (self.upstream, *self._others):
            with suppress(UpstreamError):
                reply = await fetch(upstream, "GET", path, self._headers, head_only=True)
                self.upstream, self._others, self.last_probe = upstream, [], reply.status
                return reply.status
        raise UpstreamError("it does not answer yet")

    async def call(self, method: str, path: str, headers: Mapping[str, str]) -> Reply:
        sent = {**self._headers, "Authorization": f"Bearer {self._token}", **headers}
        return await fetch(self.upstream, method, path, sent)

    async def stop(self) -> None:
        self.upstream.close()
        await self.process.stop()
        self.place.socket.unlink(missing_ok=True)
        self._on_stopped()
