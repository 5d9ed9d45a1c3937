"""HTTPS, from a Caddy that the box runs in front of its edge and its console."""

import asyncio
import json
import logging
import os
import re
import secrets
import shutil
import ssl
from collections.abc import AsyncIterator, Container, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starlette.datastructures import QueryParams
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from carlos.base import files
from carlos.base.machine import output_of
from carlos.base.process import lasting
from carlos.base.process.lasting import LastingProcess
from carlos.base.process.supervisor import Supervisor
from carlos.base.process.tree import LaunchRecords
from carlos.model.addresses import LETS_ENCRYPT, Address, Site
from carlos.model.checks import Check
from carlos.model.errors import CarlosError
from carlos.model.names import printable
from carlos.server.handover import Handover

log = logging.getLogger(__name__)

CADDY_EDGE, CADDY_CONSOLE = CADDY_SOCKETS = "to-edge", "to-console"

_TIMEOUT = 30
_STOPS_WITHIN = 5


@dataclass(frozen=True)
class Tls:
    https: Address
    http: Address
    directory: str  # of the ACME authority
    authority_roots: Path | None
    email: str | None


def find_caddy() -> str:
    if program := shutil.which("caddy"):
        return program
    raise CarlosError(
        "--tls needs Caddy, which is not on the PATH",
        "install version 2.6 or newer, as with `apt install caddy`, and disable its own service",
    )


class Caddy:
    def __init__(
        self,
        tls: Tls,
        site: Site,
        home: Path,
        sockets: Path,
        console_url: str,
        of_systemd: Mapping[Address, int],
    ) -> None:
        self._tls = tls
        self._site = site
        self._home = home
        self._sockets = sockets
        self._console_url = console_url
        self._of_systemd = {at: of_systemd[at] for at in (tls.https, tls.http) if at in of_systemd}
        self._records = LaunchRecords(home / "running", _STOPS_WITHIN)
        self.question_path = f"/certificates/{secrets.token_urlsafe(16)}"

    @asynccontextmanager
    async def running(self, before: Handover) -> AsyncIterator[None]:
        """Keep Caddy listening inside this block, and start it again if it exits."""
        first = self._process = await self._take_over(before) or self._launch()
        try:
            await self._until_listening(first)
        except BaseException:
            await first.stop()
            raise
        waiting = [first]
        self._supervisor = Supervisor(
            lambda: waiting.pop() if waiting else self._launch(),
            lambda ending: log.error("Caddy %s", ending),
        )
        try:
            yield
        finally:
            await self._supervisor.stop()
            await self._process.stop()

    async def hand_over(self, handover: Handover) -> None:
        await self._supervisor.leave_running()
        handover.caddy, handover.question_path = self._process.detach(), self.question_path

    async def check(self) -> Check:
        """Check that the console has a certificate.

        Every other name needs the same DNS, ports and authority.
        """
        name, roots = self._site.console_host, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        roots.check_hostname, roots.verify_mode = False, ssl.CERT_NONE  # it is our own Caddy
        try:
            async with asyncio.timeout(_TIMEOUT):
                address = self._tls.https.from_this_machine()
                _, writer = await asyncio.open_connection(*address, ssl=roots, server_hostname=name)
        except OSError:
            advice = "check its DNS and ports 80 and 443; the box's log has Caddy's reason"
            return Check("https", "failed", f"{name} has no certificate; {advice}")
        writer.close()
        return Check("https", "ok", f"{name} has a certificate")

    async def _take_over(self, before: Handover) -> LastingProcess | None:
        """The Caddy from before a reload, if its settings are still right. Any other is stopped."""
        if before.caddy is None:
            await self._records.stop_leftovers()
            return None
        self.question_path = before.question_path
        process = LastingProcess(before.caddy, _log, self._records)
        if (self._home / "config.json").read_bytes() == self._settings(find_caddy()):
            return process
        log.warning("Caddy's settings have changed, so it starts again")
        await process.stop()
        return None

    def _launch(self) -> LastingProcess:
        """Start Caddy. Its settings are written each time, because it may have been upgraded."""
        program, config = find_caddy(), self._home / "config.json"
        if self._of_systemd:
            _require_sockets_from_systemd(program)
        files.write(config, self._settings(program))
        proxies = {name: value for name, value in os.environ.items() if "proxy" in name.lower()}
        command, variables = [program, "run", "--config", str(config)], {"HOME": str(self._home)}
        passed = list(self._of_systemd.values())
        running = lasting.start(command, self._home, proxies | variables, passed)
        self._process = LastingProcess(running, _log, self._records)
        return self._process

    def _settings(self, program: str) -> bytes:
        modules = output_of(program, "list-modules").split()
        return json.dumps(self._config(modules), indent=2).encode()

    def _listening_on(self, address: Address) -> list[str]:
        descriptor = self._of_systemd.get(address)
        return [f"fd/{descriptor}" if descriptor else _for_caddy(address)]

    async def _until_listening(self, process: LastingProcess) -> None:
        deadline = asyncio.get_running_loop().time() + _TIMEOUT
        while not process.exited.done() and asyncio.get_running_loop().time() < deadline:
            if len(await process.listeners()) >= 2:
                return
            await asyncio.wait([process.exited], timeout=0.02)
        reason = process.last_output().rpartition("\n")[2]
        of_ports = "stop any other server on its ports; below 1024 they need CAP_NET_BIND_SERVICE"
        raise CarlosError(f"Caddy did not start: {reason}", of_ports if "bind" in reason else "")

    def _config(self, modules: Container[str]) -> dict[str, Any]:
        tls, question = self._tls, self._console_url + self.question_path
        # Caddy 2.6 has only `ask`, and from 2.10 `ask` alone is refused.
        on_demand = (
            {"permission": {"module": "http", "endpoint": question}}
            if "tls.permission.http" in modules
            else {"ask": question}
        )
        # A handshake is Caddy's alone. It asks which names to certify, and that wakes nothing.
        automation = {
            "on_demand": on_demand,
            "policies": [{"on_demand": True, "issuers": [self._issuer()]}],
        }
        to_console = {"match": [{"host": [self._site.console_host]}], "terminal": True}
        secure = {
            "listen": self._listening_on(tls.https),
            "protocols": ["h1", "h2"],
            "tls_connection_policies": [{}],
            "read_header_timeout": "30s",
            "routes": [
                to_console | _proxy(self._sockets / CADDY_CONSOLE),
                _proxy(self._sockets / CADDY_EDGE),
            ],
        }
        location = self._site.url("{http.request.host}") + "{http.request.uri}"
        redirect = {"handler": "static_response", "status_code": 308}
        plain = {
            "listen": self._listening_on(tls.http),
            "read_header_timeout": "30s",
            "routes": [{"handle": [redirect | {"headers": {"Location": [location]}}]}],
        }
        no_automation = {"automatic_https": {"disable": True}}
        return {
            "admin": {"disabled": True, "config": {"persist": False}},
            "logging": {"logs": {"default": {"level": "ERROR"}}},
            "storage": {"module": "file_system", "root": str(self._home / "storage")},
            "apps": {
                "tls": {"automation": automation, "disable_ocsp_stapling": True},
                "http": {
                    "http_port": tls.http.port,
                    "https_port": tls.https.port,
                    "grace_period": "2s",
                    "servers": {"https": secure | no_automation, "http": plain | no_automation},
                },
            },
        }

    def _issuer(self) -> dict[str, Any]:
        tls = self._tls
        challenges = {
            "bind_host": _for_caddy(tls.http).rpartition(":")[0].strip("[]"),
            "http": {"alternate_port": tls.http.port},
            "tls-alpn": {"alternate_port": tls.https.port},
        }
        issuer = {
            "module": "acme",
            "ca": tls.directory,
            "email": tls.email,
            "challenges": challenges,
        }
        if tls.directory != LETS_ENCRYPT:  # otherwise a retry would go to Let's Encrypt's staging
            issuer["test_ca"] = tls.directory
        roots = [str(tls.authority_roots.absolute())] if tls.authority_roots else []
        return issuer | {"trusted_roots_pem_files": roots}


class AnsweringCaddy:
    """Middleware that tells Caddy whether a name may have a certificate."""

    def __init__(self, app: ASGIApp, path: str, console_host: str, routes: Container[str]) -> None:
        self._app = app
        self._path = path
        self._console_host = console_host
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] == self._path:
            name = QueryParams(scope["query_string"]).get("domain", "").lower()
            app = Response(
                status_code=200 if name in self._routes or name == self._console_host else 404
            )
        await app(scope, receive, send)


def _require_sockets_from_systemd(program: str) -> None:
    version = re.search(r"(\d+)\.(\d+)", output_of(program, "version"))
    if version and (int(version[1]), int(version[2])) < (2, 9):
        raise CarlosError(
            f"Caddy {version[0]} cannot take its ports from systemd",
            "install 2.9 or newer, or take those ports out of the socket unit",
        )


def _proxy(socket: Path) -> dict[str, Any]:
    """A Caddy route to a socket.

    It removes forwarding headers, because the edge trusts all that arrive this way.
    """
    unforged = {"handler": "headers", "request": {"delete": ["Forwarded", "X-Forwarded-*"]}}
    # Shorter than the time after which either server closes an idle connection.
    transport = {"protocol": "http", "compression": False, "keep_alive": {"idle_timeout": "30s"}}
    upstreams = [{"dial": f"unix/{socket}"}]
    return {
        "handle": [
            unforged,
            {"handler": "reverse_proxy", "upstreams": upstreams, "transport": transport},
        ]
    }


def _for_caddy(address: Address) -> str:
    return f":{address.port}" if address.host in ("::", "0.0.0.0") else str(address)


def _log(lines: str) -> None:
    for line in lines.splitlines():
        # The first come before it has read its settings, and the other when a client leaves.
        if not ('"level":"info"' in line or "aborting with incomplete response" in line):
            log.warning("Caddy: %s", printable(line))
