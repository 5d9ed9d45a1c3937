"""Carries out the work that the machine asks for, with real processes, files and the catalog."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from carlos.base import files
from carlos.base.file_events import FileEvents
from carlos.base.jobs import Priority
from carlos.base.process.interface import Process, StartFailed, run_to_success
from carlos.base.process.isolation import hint_at_refusal
from carlos.base.process.server import Server, until_ready
from carlos.base.process.supervisor import Supervisor
from carlos.base.tasks import in_thread
from carlos.db.catalog import keys
from carlos.db.catalog.interface import ABSENT, load
from carlos.db.journal.journal import EventKind
from carlos.db.timers.timers import Timers
from carlos.engine.admission import Admission
from carlos.engine.app_process import AppProcess
from carlos.engine.fleet.membership import Fleet
from carlos.engine.holds import Holds
from carlos.engine.instance import Instance
from carlos.engine.store_health import RecordsInStore, StoreHealth
from carlos.engine.write_log import WriteLog
from carlos.model.errors import CarlosError, StoreDown
from carlos.model.fleet import BoxRecord, Owner
from carlos.model.instance import messages as m
from carlos.model.instance.state import InstanceState
from carlos.model.records import InstanceRecord, Record
from carlos.model.run_spec import RunSpec
from carlos.model.timeouts import Timeouts
from carlos.runtime.interface import Runtime
from carlos.storage import checking, installing, saving
from carlos.storage.services import Data, Services
from carlos.storage.snapshots import manifest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Effects:
    services: Services
    runtime: Runtime
    timers: Timers
    admission: Admission
    store_health: StoreHealth
    timeouts: Timeouts
    fleet: Fleet | None
    file_events: FileEvents | None  # without them there is no log
    records_in_store: RecordsInStore

    async def perform(self, work: m.Work, instance: Instance, state: InstanceState) -> Any:
        """Do one piece of work. `state` is the state that asked for it."""
        data, run = Data(self.services, state.record, state.status), self.services.jobs.run
        match work:
            case m.Admit(needs_room, needs_slot):
                return await self.admission.admit(
                    instance, needs_room=needs_room, needs_slot=needs_slot
                )
            case m.Suspend(process):
                return await instance.processes[process].suspend(self.timeouts.resume)
            case m.Resume(process):
                return await instance.processes[process].resume(self.timeouts.resume)
            case m.Prepare(spec):
                return await self._prepare(spec, state)
            case m.Open(spec):
                return await self._open(instance, spec, data, migrates=state.is_migrating)
            case m.Migrate():
                return await self._migrate(instance, work)
            case m.Launch():
                return await self._launch(instance, work)
            case m.KeepMigration(spec):
                return await installing.keep_migration(data, spec)
            case m.Drain():
                return await self._drain(instance, work)
            case m.Terminate(process):
                return await self._terminate(instance, process)
            case m.Close():
                return await self._close(data, state)
            case m.Search():
                return await run(Priority.URGENT, saving.search_store, data.series, data.status)
            case m.Check(is_urgent):
                priority = Priority.URGENT if is_urgent else Priority.BACKGROUND
                return await checking.check(data, state.sealed, priority)
            case m.Compare(request):
                return await checking.audit(
                    data, request.snapshot, is_restorable=request.is_restorable
                )
            case m.Fetch():
                return await installing.fetch(data, state.finding, has_log=state.replicates)
            case m.Install(request):
                return await installing.install(data, request, state.fault)
            case m.Unstage():
                return await installing.unstage(data)
            case m.Drop():
                return await installing.drop(data)
            case m.Discard():
                self.services.meter.note_size(state.record, 0)
                return await installing.discard(data)
            case m.Purge():
                return await self.purge(state.record)
            case m.Capture():
                with self.writers_of(state.record) as writers:
                    return await saving.take_snapshot(
                        data, work, state.version, writers, may_pack=not self.has_older_box
                    )
            case m.Append():
                return await self._append(instance, work, data, state.version)
            case m.Upload(snapshot, is_urgent):
                await saving.dequeue(data, snapshot.number - 1)
                async with self.store_health.uploading(is_urgent=is_urgent):
                    return await saving.send(
                        data, snapshot, Priority.URGENT if is_urgent else Priority.TRANSFER
                    )
            case m.Dequeue(snapshot):
                return await saving.dequeue(data, snapshot.number)
            case m.Thin():
                return await run(
                    Priority.TRANSFER,
                    saving.thin_store,
                    data.series,
                    data.status,
                    self.services.clock.utc(),
                )
            case m.Verify(request) if request.snapshot:
                return await saving.read_back(data, request.snapshot)
            case m.Commit():
                return await self._commit(work, state)
            case m.Disown():
                return await self._disown(state)
        raise NotImplementedError(work)

    def start_sidecars(self, instance: Instance, app: AppProcess) -> None:
        """Start the sidecars of a process that now serves, once its predecessor's have stopped."""
        others = [other for other in instance.processes.values() if other is not app]

        def report(name: str, ending: str) -> None:
            instance.log(EventKind.TROUBLE, message=f"the {name} {ending}")

        app.sidecars = [
            Supervisor(
                partial(self.runtime.start_sidecar, app.spec, app.server, name),
                partial(report, name),
                before=lambda: asyncio.gather(*(other.stop_sidecars() for other in others)),
            )
            for name in app.spec.sidecars
        ]

    def start_log(self, instance: Instance) -> WriteLog:
        assert self.file_events is not None
        writers = partial(self.runtime.process_groups, instance.record.id)
        return WriteLog(instance.data, self.file_events, writers, partial(instance.post, m.Wrote()))

    @contextmanager
    def writers_of(self, record: InstanceRecord) -> Iterator[list[int]]:
        """The process groups that a job may pause. They are resumed even if the job is killed."""
        try:
            yield self.runtime.process_groups(record.id)
        finally:
            self.runtime.end_pauses(record.id)

    @property
    def has_older_box(self) -> bool:
        """Whether a rolling upgrade is under way, so that an older box may get any instance."""
        return self.fleet is not None and _any_is_older(self.fleet.view.boxes.values())

    @property
    def has_older_taker(self) -> bool:
        """Whether such a box is up, and would take over at once if this one were lost."""
        return self.fleet is not None and _any_is_older(self.fleet.view.takers)

    async def _append(
        self, instance: Instance, work: m.Append, data: Data, version: str | None
    ) -> m.Appended:
        assert instance.write_log is not None
        if barred := self.store_health.barred:
            raise StoreDown(barred.message, barred.hint)
        await instance.gather_responses()
        try:
            appended = await instance.write_log.append(data, work, version)
        except StoreDown as error:
            self.store_health.note(error)
            raise
        if appended.has_entry:
            self.store_health.note(None)
            await self.records_in_store.until_included(data.record)
        return replace(appended, needs_snapshot=appended.has_entry and self.has_older_taker)

    async def purge(self, record: InstanceRecord) -> None:
        """The store's part is left to whoever watches the catalog, as the store may be down."""
        catalog, layout = self.services.catalog, self.services.layout
        gone = [keys.data(record.id), keys.kept(record.id)]
        # One that is still declared keeps its owner, or another box would claim it.
        if await catalog.get(keys.instance(record.app_id, record.id)) is None:
            gone.append(keys.owner(record.id))
        await in_thread(files.remove_tree, layout.instance(record.app_id, record.id).root)
        await catalog.commit(puts={keys.purged(record.id): Record()}, deletes=gone)
        self.services.meter.note_size(record, 0)

    async def _prepare(self, spec: RunSpec, state: InstanceState) -> None:
        await self.runtime.prepare(spec)
        if (previous := state.last_good.release) and not spec.has_release(previous):
            await self.runtime.supersede(spec, previous)

    async def _open(self, instance: Instance, spec: RunSpec, data: Data, *, migrates: bool) -> None:
        if migrates:
            await installing.leave_undo(data)
        await in_thread(data.local.mark_awake)
        await self.runtime.open(spec, Holds(instance, self.services.clock))

    async def _close(self, data: Data, state: InstanceState) -> m.Sealed | None:
        try:
            await self.runtime.close(state.record)
        except OSError as error:
            log.warning("%s: cannot remove its sockets: %s", state.record.host, error)
        return await checking.seal(data) if state.may_seal else None

    async def _migrate(self, instance: Instance, work: m.Migrate) -> None:
        spec = work.spec
        for release in work.releases:
            of_its_time, line = spec, "its release: line"
            if not spec.has_release(release):
                await self.runtime.prepare(of_its_time := spec.with_release(release))
                line = f"the release: line of version {release.version}, which it had missed,"
            instance.log(EventKind.MIGRATING, version=release.version)
            await self.runtime.provide_folder(of_its_time)
            process = self.runtime.start_migration(of_its_time)
            if failure := await run_to_success(process, self.timeouts.migrate):
                with _blaming(spec, process):
                    await self.runtime.require_release_untouched(spec, ready=False)
                    raise StartFailed(f"could not migrate: {line} {failure}")

    async def _launch(
        self, instance: Instance, work: m.Launch, failed: Server | None = None
    ) -> int | None:
        """`failed` is a warm start that did not answer. Only a plain start's failure counts."""
        spec = work.spec
        await self.runtime.provide_folder(spec)
        if work.is_bare:
            instance.processes[work.process] = AppProcess(spec, self.runtime.start_stand_in(spec))
            return None
        await self.runtime.require_room(spec)
        server = self.runtime.start_server(spec, may_be_warm=failed is None)
        app = instance.processes[work.process] = AppProcess(spec, server)
        with _blaming(spec, server.process):
            try:
                await until_ready(server, spec.app.health, self.timeouts.ready)
            except StartFailed as error:
                if server.kind == "plain":
                    await self.runtime.require_release_untouched(spec, ready=False)
                    raise
                message = f"a {server.kind} start {error}; trying a plain one"
                instance.log(EventKind.TROUBLE, message=message)
            else:
                self.runtime.note_ready(spec, server, failed)
                await self.runtime.require_release_untouched(spec, ready=True)
                return server.last_probe
        await app.terminate()
        return await self._launch(instance, work, server)

    async def _drain(self, instance: Instance, work: m.Drain) -> None:
        app = instance.processes[work.process]
        if not work.asks_next_due:
            await app.stop_sidecars()
        await app.drain(self.timeouts.drain)
        if work.asks_next_due and instance.record.gets_timers:
            due = await app.next_due(self.timeouts.next_due)
            try:
                await self.timers.record_next_due(instance.record.id, due)
            except CarlosError as error:
                log.error("%s: cannot record its next-due time: %s", instance.record.host, error)

    async def _terminate(self, instance: Instance, process: int) -> None:
        if app := instance.processes.get(process):  # a launch may have ended before it began
            try:
                await app.terminate()
            finally:
                app.has_ended = True
                del instance.processes[process]

    async def _commit(self, work: m.Commit, state: InstanceState) -> bool:
        """The status's own revision is a condition too, or a timed-out commit could land late."""
        catalog, id = self.services.catalog, state.record.id
        puts: dict[str, Record] = {keys.data(id): work.status}
        if work.last_good is not state.recorded_last_good:
            puts[keys.last_good(id)] = work.last_good
        while True:
            last = await catalog.get(keys.data(id))
            conditions = {
                keys.owner(id): state.revision,
                keys.data(id): last.revision if last else ABSENT,
            }
            if await catalog.commit(conditions=conditions, puts=puts):
                return True
            owner = await catalog.get(keys.owner(id))
            if (owner.revision if owner else ABSENT) != state.revision:
                return False

    async def _disown(self, state: InstanceState) -> None:
        assert self.fleet is not None
        key = keys.owner(state.record.id)
        await self.timers.publish_all(state.record.id)
        if owner := await load(self.fleet.catalog, key, Owner):
            # If the owner record has changed, our commit succeeded but its reply was lost, and
            # another box has claimed the instance. That is success too.
            released = owner.record.but(released=True)
            await self.fleet.commit_surely({key: state.revision}, {key: released})


def _any_is_older(boxes: Iterable[BoxRecord]) -> bool:
    return any(box.snapshot_format < manifest.FORMAT for box in boxes)


@contextmanager
def _blaming(spec: RunSpec, process: Process) -> Iterator[None]:
    """Name the version in a failed start, and attach the last output of its process."""
    try:
        yield
    except StartFailed as error:
        output = process.last_output()
        failure = StartFailed(f"version {spec.version} {error}", hint_at_refusal(output) or "")
        failure.output = output
        raise failure from None
