"""What the layers above may ask of a runtime."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NoReturn, Protocol

from carlos.base.jobs import Jobs
from carlos.base.process.attached import Attached, Terminal
from carlos.base.process.interface import Process
from carlos.base.process.output import Sink
from carlos.base.process.server import Server
from carlos.model.checks import Check
from carlos.model.records import App, InstanceRecord, Plan, Release
from carlos.model.run_spec import RunSpec
from carlos.model.timers import Timer
from carlos.model.warmth import TemplateStatus
from carlos.runtime.control_socket import Holds


class Runtime(Protocol):
    @property
    def limits_memory(self) -> bool: ...

    @property
    def limits_cpu(self) -> bool: ...

    def require_isolation(self, because: str) -> None:
        """Raise Conflict if this machine cannot keep apps apart, unless the operator accepts it."""

    async def run(self) -> NoReturn:
        """Do the runtime's background work. Cancel this once no instance has a process."""

    def note_operator(self, account_id: str) -> None:
        """Note which account is the operator's. Until then every app counts as a member's."""

    async def build(self, app: App, release: Release, earlier: Sequence[Plan]) -> Release:
        """Make a directory release ready to run, if it is not, and return it with its plan.

        `earlier` holds the plans of the app's other releases, the newest first.
        """

    async def provide(self, app: App, release: Release) -> None:
        """Fetch and build a release, unless this machine has it already."""

    async def prepare(self, spec: RunSpec) -> None:
        """Provide the spec's release."""

    async def supersede(self, spec: RunSpec, previous: Release) -> None:
        """Make the spec's files look newer than those of the release that ran before."""

    async def open(self, spec: RunSpec, holds: Holds) -> None:
        """Make ready what the instance needs for as long as it has a process."""

    async def provide_folder(self, spec: RunSpec) -> None:
        """Make ready the paths that belong to the instance. Call this before each start."""

    async def require_room(self, spec: RunSpec) -> None:
        """Raise StartFailed if the instance was stopped for its files, and still has them."""

    def start_migration(self, spec: RunSpec) -> Process: ...

    def start_server(self, spec: RunSpec, *, may_be_warm: bool) -> Server: ...

    def start_stand_in(self, spec: RunSpec) -> Server:
        """Start a process that does nothing, and has the place where the app would listen."""

    def note_ready(self, spec: RunSpec, server: Server, failed: Server | None) -> None:
        """Note that a server has answered. `failed` is a warm or watched start that it replaced."""

    async def template_of(self, app: App) -> TemplateStatus: ...

    def forget_templates(self, app_id: str) -> None: ...

    def start_sidecar(self, spec: RunSpec, server: Server, name: str) -> Process: ...

    def start_scheduled(self, spec: RunSpec, server: Server, timer: Timer, hear: Sink) -> Process:
        """Start a timer's command. Its output goes to the log, and to `hear`."""

    def start_command(
        self, spec: RunSpec, server: Server, arguments: Sequence[str], stdin: bytes | Terminal
    ) -> Attached: ...

    def start_query(self, app: App, readable: Sequence[Path], order: bytes) -> Attached:
        """Start `query_reader`, with the app's limits and with no right to write."""

    async def require_release_untouched(self, spec: RunSpec, *, ready: bool) -> None:
        """Raise StartFailed if the app wrote into its release. Call this after every start."""

    async def examine(self, jobs: Jobs) -> list[Check]:
        """Check what an app is kept from on this machine, and that its data can be saved."""

    def process_groups(self, instance_id: str) -> list[int]:
        """The groups of all the processes that can write the instance's data."""

    def end_pauses(self, instance_id: str) -> None:
        """Leave those running after a job that could pause them, and frozen ones frozen."""

    async def memory(self, instance_ids: Collection[str]) -> dict[str, int]:
        """The memory in bytes of those of these instances that have a process."""

    async def close(self, instance: InstanceRecord) -> None:
        """Undo `open`, however far it got, once no process is left."""
