"""A launched process that answers HTTP, and the wait until it is ready."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from carlos import __version__
from carlos.base import files
from carlos.base.http.messages import Reply, UpstreamError
from carlos.base.http.upstream import Upstream, fetch
from carlos.base.process.group import Group
from carlos.base.process.interface import Process, StartFailed
from carlos.base.tasks import cancel
from carlos.model.times import format_duration


class FixedPorts:
    """The ports, other than $PORT, on which an app has answered.

    Another port, such as one for metrics, may open before $PORT does, and must get no visitors.
    So a new one is taken only after `patience` seconds, and is then remembered in `file`.
    """

    def __init__(self, patience: float, file: Path | None = None) -> None:
        self.patience = patience
        self._file = file
        self.known = set(map(int, file.read_text().split())) if file and file.exists() else set()

    def add(self, port: int) -> None:
        if port not in self.known and self._file:
            files.write(self._file, " ".join(map(str, [*self.known, port])).encode())
        self.known.add(port)


@dataclass(frozen=True)
class Place:
    """Where a process is told to listen."""

    socket: Path
    port: int | None = None
    group: Group = field(default_factory=Group, compare=False)

    @property
    def variables(self) -> dict[str, str]:
        return {"CARLOS_SOCKET": str(self.socket)} | ({"PORT": str(self.port)} if self.port else {})

    def __str__(self) -> str:
        return f"127.0.0.1:$PORT ({self.port}) or $CARLOS_SOCKET" if self.port else "its socket"


class Server(Protocol):
    """A process that answers HTTP."""

    @property
    def process(self) -> Process: ...

    @property
    def place(self) -> Place: ...

    @property
    def kind(self) -> str:
        """How it was started: "plain", "warm", or "watched" for its imports."""

    @property
    def upstream(self) -> Upstream:
        """The address on which the server answers. It is settled once a probe has succeeded."""

    @property
    def last_probe(self) -> int | None:
        """The status with which the server answered its last probe."""

    async def probe(self, path: str) -> int:
        """The status of a GET that carries no token. Raises UpstreamError."""

    async def call(self, method: str, path: str, headers: Mapping[str, str]) -> Reply:
        """A request with the instance's admin token. Raises UpstreamError."""

    async def stop(self) -> None: ...


class SocketServer:
    def __init__(
        self,
        process: Process,
        place: Place,
        kind: str,
        site_headers: Mapping[str, str],
        token: str,
        on_stopped: Callable[[], None],
        fixed_ports: FixedPorts | None = None,
    ) -> None:
        """Without `fixed_ports`, it can only be on its socket or on $PORT."""
        self.process = process
        self.place = place
        self.kind = kind
        self.last_probe: int | None = None
        self.upstream = Upstream(str(place.socket))
        self._fixed_ports = fixed_ports
        self._began = time.monotonic()
        self._headers = {**site_headers, "User-Agent": f"carlos-probe/{__version__}"}
        self._token = token
        self._on_stopped = on_stopped

    async def probe(self, path: str) -> int:
        """Send a probe to each address. Whichever answers first is used from then on."""
        network = self.place.group.network
        for address in (None, *await self._other_addresses()):
            upstream = (
                Upstream(address, new_socket=network.new_socket if network else None)
                if address
                else self.upstream
            )
            with suppress(UpstreamError):
                reply = await fetch(upstream, "GET", path, self._headers, head_only=True)
                self.upstream, self.last_probe = upstream, reply.status
                if address and address[1] != self.place.port and self._fixed_ports is not None:
                    self._fixed_ports.add(address[1])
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

    async def _other_addresses(self) -> list[tuple[str, int]]:
        port, network = self.place.port, self.place.group.network
        if self.last_probe or not port:
            return []
        if network is None:
            return [("127.0.0.1", port), ("::1", port)]  # some runtimes take "localhost" for ::1
        try:
            found = await network.listeners()
        except OSError:
            return []
        if (given := [one for one in found if one[1] == port]) or self._fixed_ports is None:
            return given
        has_waited = time.monotonic() - self._began >= self._fixed_ports.patience
        return [one for one in found if has_waited or one[1] in self._fixed_ports.known]


async def until_ready(server: Server, path: str, timeout: float) -> None:
    """Wait for an answer below 500, or raise StartFailed. Accepting a connection is not enough."""
    exited = server.process.exited
    probing = asyncio.create_task(_probe_until_healthy(server, path))
    endings: list[asyncio.Future[Any]] = [probing, exited]
    try:
        await asyncio.wait(endings, timeout=timeout, return_when="FIRST_COMPLETED")
        if exited.done():
            raise StartFailed(f"{server.process.ending()} before it was ready")
        if probing.done():
            return probing.result()
    finally:
        await cancel(probing)
    status = server.last_probe
    seen = f"answered GET {path} with {status}" if status else await _silence(server)
    raise StartFailed(f"was not ready within {format_duration(timeout)}: it {seen}")


async def _silence(server: Server) -> str:
    addresses = [listener.address for listener in await server.process.listeners()]
    if any(
        one in (str(server.place.socket), f"127.0.0.1:{server.place.port}") for one in addresses
    ):
        return f"listens on {server.place}, but never answered there"
    where = f"on {', '.join(addresses)}" if addresses else "nowhere"
    return f"never answered on {server.place}, and listens {where}"


async def _probe_until_healthy(server: Server, path: str) -> None:
    waited = 0.0
    while True:
        try:
            status = await server.probe(path)
        except UpstreamError:
            pause = 0.001 + waited / 100  # adds at most about 1% to any start
        else:
            if status < 500:
                return
            pause = 0.05 + waited / 10  # each of these costs the app a request
        await asyncio.sleep(pause)
        waited += pause
