"""What the layers above may ask of a runtime."""

from collections.abc import Collection, Sequence
from typing import NoReturn, Protocol

from carlos.base.jobs import Jobs
from carlos.base.process.attached import Attached
from carlos.base.process.interface import Process, Server
from carlos.model.checks import Check
from carlos.model.records import App, InstanceRecord, Release
from carlos.model.run_spec import RunSpec
from carlos.model.warmth import TemplateStatus


class Runtime(Protocol):
    @property
    def limits_memory(self) -> bool: ...

    async def run(self) -> NoReturn:
        """Its own upkeep. Cancel this once no instance has a process."""

    async def build(self, app: App, release: Release) -> dict[str, str]:
        """Make a directory release ready to run, if it is not. Returns its Procfile."""

    async def provide(self, app: App, release: Release) -> None:
        """Fetch and build it, if this machine has yet to or has lost that."""

    async def prepare(self, spec: RunSpec) -> None:
        """Provide its release."""

    async def supersede(self, spec: RunSpec, previous: Release) -> None:
        """Make its release's files look newer than those of the release that ran before."""

    async def open(self, spec: RunSpec) -> None:
        """Make ready what the instance needs for as long as it has a process."""

    def start_migration(self, spec: RunSpec) -> Process: ...

    def start_server(self, spec: RunSpec, *, may_be_warm: bool) -> Server: ...

    def note_ready(self, spec: RunSpec, server: Server, failed: Server | None) -> None:
        """`failed` is a start of another kind that this plain one has replaced."""

    async def template_of(self, app: App) -> TemplateStatus: ...

    def forget_templates(self, app_id: str) -> None: ...

    def start_sidecar(self, spec: RunSpec, server: Server) -> Process: ...

    def start_command(
        self, spec: RunSpec, server: Server, arguments: Sequence[str], stdin: bytes
    ) -> Attached: ...

    async def require_release_untouched(self, spec: RunSpec, *, ready: bool) -> None:
        """After a start, good or bad. Raises StartFailed if the app wrote into its release."""

    async def examine(self, jobs: Jobs) -> list[Check]:
        """What an app is kept from here, and whether its data can be saved."""

    async def memory(self, instance_ids: Collection[str]) -> dict[str, int]:
        """In bytes, of those that have a process."""

    async def close(self, instance: InstanceRecord) -> None:
        """Undo `open`, however far it got, once no process is left."""
