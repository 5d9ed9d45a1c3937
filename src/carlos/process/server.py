"""A launched process and the socket on which it answers."""

from collections.abc import Mapping
from pathlib import Path

from carlos import __version__
from carlos.process.interface import Process
from carlos.wire import Reply, Upstream, fetch


class SocketServer:
    def __init__(
        self, process: Process, socket: Path, site_headers: Mapping[str, str], token: str
    ) -> None:
        self.process = process
        self.upstream = Upstream(str(socket))
        self._socket = socket
        self._headers = {**site_headers, "User-Agent": f"carlos-probe/{__version__}"}
        self._token = token

    async def probe(self, path: str) -> int:
        return (await fetch(self.upstream, "GET", path, self._headers, head_only=True)).status

    async def call(self, method: str, path: str, headers: Mapping[str, str]) -> Reply:
        sent = {**self._headers, "Authorization": f"Bearer {self._token}", **headers}
        return await fetch(self.upstream, method, path, sent)

    async def stop(self) -> None:
        self.upstream.close()
        await self.process.stop()
        self._socket.unlink(missing_ok=True)
