"""Turns a blueprint into processes, by the app contract."""

import asyncio
import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Protocol

from carlos.core.blueprint import Blueprint
from carlos.core.site import Site
from carlos.process import Launch, Launcher, Process, Server, SocketServer, StartFailed
from carlos.system import files
from carlos.system.layout import InstancePaths, Layout
from carlos.system.vault import Vault
from carlos.timers import ControlSockets


class Runtime(Protocol):
    async def open(self, blueprint: Blueprint) -> None:
        """Make ready what the instance needs for one awake period."""

    def start_server(self, blueprint: Blueprint) -> Server: ...

    def start_sidecar(self, blueprint: Blueprint, server: Server) -> Process: ...

    async def close(self, blueprint: Blueprint) -> None:
        """Undo `open`, however far it got, once no process is left."""


class LocalRuntime:
    def __init__(
        self,
        layout: Layout,
        sockets: Path,
        site: Site,
        vault: Vault,
        launcher: Launcher,
        control: ControlSockets,
    ) -> None:
        self._layout = layout
        self._sockets = sockets
        self._site = site
        self._vault = vault
        self._launcher = launcher
        self._control = control
        self._starts = count(1)

    async def open(self, blueprint: Blueprint) -> None:
        await asyncio.to_thread(files.make_directory, self._paths(blueprint).scratch)
        self._socket_directory(blueprint).mkdir(exist_ok=True)
        await self._control.open(
            blueprint.instance, self._control_socket(blueprint), self._token(blueprint)
        )

    def start_server(self, blueprint: Blueprint) -> Server:
        socket = self._socket_directory(blueprint) / f"{next(self._starts)}.sock"
        arguments = ["--socket", str(socket), "--db", str(self._paths(blueprint).database)]
        process = self._launch(blueprint, arguments, str(socket))
        headers = self._site.headers(blueprint.instance.host)
        return SocketServer(process, socket, headers, self._token(blueprint))

    def start_sidecar(self, blueprint: Blueprint, server: Server) -> Process:
        return self._launch(blueprint, ["sidecar", "run"], server.upstream.socket_path)

    async def close(self, blueprint: Blueprint) -> None:
        self._control.close(blueprint.instance)
        await asyncio.to_thread(files.remove_tree, self._socket_directory(blueprint))

    def _launch(self, blueprint: Blueprint, arguments: Sequence[str], socket: str) -> Process:
        if blueprint.release is None:
            raise StartFailed("the app has no release to run", "deploy or promote one")
        paths = self._paths(blueprint)
        executable = self._layout.executable(blueprint.app.id, blueprint.release.id)
        environment = self._environment(blueprint, socket)
        return self._launcher.launch(
            Launch([executable, *arguments], paths.data, environment, paths.output)
        )

    def _environment(self, blueprint: Blueprint, socket: str) -> dict[str, str]:
        instance, paths = blueprint.instance, self._paths(blueprint)
        return {
            "PATH": os.environ.get("PATH", os.defpath),
            "LANG": "C.UTF-8",
            "HOME": str(paths.scratch),
            "TMPDIR": str(paths.scratch),
            "PYTHONUNBUFFERED": "1",  # or a crashed app's last lines would be lost
            **instance.env,
            "CARLOS_HOST": instance.host,
            "CARLOS_HOSTS": instance.host,
            "CARLOS_URL": self._site.url(instance.host),
            "CARLOS_REGION": self._site.region,
            "CARLOS_SOCKET": socket,
            "CARLOS_DB": str(paths.database),
            "CARLOS_DATA_DIR": str(paths.data),
            "CARLOS_CONTROL_SOCKET": str(self._control_socket(blueprint)),
            "CARLOS_ADMIN_TOKEN": self._token(blueprint),
            "CARLOS_INSTANCE_KEY": self._vault.unseal(
                instance.sealed_instance_key, or_stand_in=instance.key_lost
            ),
        }

    def _token(self, blueprint: Blueprint) -> str:
        instance = blueprint.instance
        return self._vault.unseal(instance.sealed_admin_token, or_stand_in=instance.key_lost)

    def _paths(self, blueprint: Blueprint) -> InstancePaths:
        return self._layout.instance(blueprint.app.id, blueprint.instance.id)

    def _socket_directory(self, blueprint: Blueprint) -> Path:
        return self._sockets / blueprint.instance.id

    def _control_socket(self, blueprint: Blueprint) -> Path:
        return self._socket_directory(blueprint) / "control.sock"
