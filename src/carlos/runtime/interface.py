"""What the layers above may ask of a runtime."""

from collections.abc import Collection, Sequence
from typing import NoReturn, Protocol

from carlos.core.blueprint import Blueprint
from carlos.core.checks import Check
from carlos.core.records import App, InstanceRecord, Release
from carlos.core.warmth import TemplateStatus
from carlos.process import Attached, Process, Server
from carlos.system.helpers import Helpers


class Runtime(Protocol):
    @property
    def limits_memory(self) -> bool: ...

    async def run(self) -> NoReturn:
        """Its own upkeep. Cancel this once no instance has a process."""

    async def build(self, app: App, release: Release) -> dict[str, str]:
        """Make a directory release ready to run, if it is not. Returns its Procfile."""

    async def provide(self, app: App, release: Release) -> None:
        """Fetch and build it, if this machine has yet to or has lost that."""

    async def prepare(self, blueprint: Blueprint) -> None:
        """Provide its release."""

    async def supersede(self, blueprint: Blueprint, previous: Release) -> None:
        """Make its release's files look newer than those of the release that ran before."""

    async def open(self, blueprint: Blueprint) -> None:
        """Make ready what the instance needs for as long as it has a process."""

    def start_migration(self, blueprint: Blueprint) -> Process: ...

    def start_server(self, blueprint: Blueprint, *, may_be_warm: bool) -> Server: ...

    def note_ready(self, blueprint: Blueprint, server: Server, failed: Server | None) -> None:
        """`failed` is a start of another kind that this plain one has replaced."""

    async def template_of(self, app: App) -> TemplateStatus: ...

    def forget_templates(self, app_id: str) -> None: ...

    def start_sidecar(self, blueprint: Blueprint, server: Server) -> Process: ...

    def start_command(
        self, blueprint: Blueprint, server: Server, arguments: Sequence[str], stdin: bytes
    ) -> Attached: ...

    async def require_release_untouched(self, blueprint: Blueprint, *, ready: bool) -> None:
        """After a start, good or bad. Raises StartFailed if the app wrote into its release."""

    async def examine(self, helpers: Helpers) -> list[Check]:
        """What an app is kept from here, and whether its data can be saved."""

    async def memory(self, instance_ids: Collection[str]) -> dict[str, int]:
        """In bytes, of those that have a process."""

    async def close(self, instance: InstanceRecord) -> None:
        """Undo `open`, however far it got, once no process is left."""
