"""The instances that this box owns, and the doors through which requests reach them."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

from carlos.base.jobs import Priority
from carlos.base.tasks import Wakeup, all_of
from carlos.db.catalog import keys
from carlos.db.catalog.interface import ABSENT, entries_below
from carlos.db.journal.request_log import RequestLog
from carlos.engine.activity import path_of
from carlos.engine.app_process import OpenRequest
from carlos.engine.effects import Effects
from carlos.engine.instance import Instance
from carlos.engine.static_files import Builds, StaticFiles
from carlos.model.errors import Closed, NotFound, Unavailable, WakeFailed
from carlos.model.instance import messages as m
from carlos.model.instance.state import InstanceState, Ownership, Settings, Stage
from carlos.model.lifecycle import PASSIVE, SIDECAR, VISITOR, WOKE, State
from carlos.model.records import DataStatus, InstanceRecord, LastGood
from carlos.model.run_spec import RunSpec
from carlos.model.screen import Answered, Screened
from carlos.storage.local import sizes_if_saved

_NO_DATA_YET = DataStatus()
_NEVER_STARTED = LastGood()
_SURVEYED_AT_ONCE = 1000
_ROUTED = (Ownership.OWNED, Ownership.FENCED)


class Instances:
    def __init__(self, effects: Effects, settings: Settings) -> None:
        self.effects = effects
        self.services = effects.services
        self.admission = effects.admission
        self.store_health = effects.store_health
        self.monotonic = effects.services.clock.monotonic
        self._settings = settings
        self._is_shutting_down = False
        self.owned: dict[str, Instance] = {}  # by id; deleted ones too, while their data is kept
        self.living: dict[str, Instance] = {}
        self.awake: dict[str, Instance] = {}
        self.routes: dict[str, Instance] = {}  # by host
        self.first_statuses: dict[str, DataStatus] = {}  # of copies that are about to be declared
        self.builds = Builds(effects)
        self.sweep_wakeup = Wakeup()
        self.on_saved: list[Callable[[], None]] = []  # told when an instance has become safe

    # The doors.

    def files(self, host: str) -> StaticFiles | None:
        """The static files of the release that an instance runs, or would run if it woke."""
        instance = self.routes.get(host)
        if instance and (release := instance.with_static_files) and not instance.is_closed:
            return StaticFiles(self.builds, instance, release)
        return None

    async def visit(
        self, host: str, target: bytes, user_agent: bytes, method: bytes = b"GET"
    ) -> OpenRequest:
        instance = self._route(host)
        if instance.screen and (screened := instance.screen.judge(method, target)):
            return self._without_waking(instance, screened)
        if app := instance.serving:
            return instance.open_request(app, VISITOR, (target, user_agent))
        wakes = instance.state.process is not State.WAKING and not instance.is_awaited
        request = await instance.enter(VISITOR, path_of(target), (target, user_agent))
        request.mark = WOKE if wakes else request.mark
        return request

    def log_request(self, host: str, line: bytes) -> None:
        if instance := self.routes.get(host):
            (instance.request_log or self._open_request_log(instance)).add(line)

    def flush_request_logs(self, instances: Iterable[Instance]) -> None:
        for log in filter(None, (instance.request_log for instance in instances)):
            log.flush()

    def sidecar(self, host: str) -> OpenRequest:
        instance = self._route(host)
        if instance.serving is None:
            raise Unavailable("a sidecar's request does not wake an instance")
        return instance.open_request(instance.serving, SIDECAR)

    def find(self, instance_id: str) -> Instance:
        instance = self.living.get(instance_id)
        if instance is None or instance.is_closed:
            raise Closed
        return instance

    def _route(self, host: str) -> Instance:
        instance = self.routes.get(host)
        if instance is None:
            raise NotFound(f"no instance at {host}")
        if instance.is_closed:
            raise Closed
        return instance

    def _open_request_log(self, instance: Instance) -> RequestLog:
        paths = self.services.layout.instance(instance.record.app_id, instance.record.id)
        with suppress(OSError):  # a static site has no directory yet
            paths.root.mkdir(0o700, parents=True, exist_ok=True)
        instance.request_log = RequestLog(paths.requests)
        return instance.request_log

    def _without_waking(self, instance: Instance, screened: Screened) -> OpenRequest:
        if screened is Screened.BLOCKED:
            raise Answered(404, "not found")
        if instance.serving:
            return instance.open_request(instance.serving, PASSIVE)
        if (failure := instance.state.current_failure) and not failure.crash:
            raise WakeFailed(failure.reason, failure.output, failure.retry_at - self.monotonic())
        raise Answered(200, "asleep")

    # Coming and going.

    async def load(self, records: Iterable[InstanceRecord], kept: Iterable[InstanceRecord]) -> None:
        """Take up the instances that this box had when it last ran."""
        catalog, parse_last_good = self.services.catalog, cache(LastGood.model_validate_json)

        async def read(prefix: str) -> dict[str, tuple[str, int]]:
            entries = entries_below(catalog, prefix)
            return {key.removeprefix(prefix): (value, at) async for key, value, at in entries}

        statuses, last_goods = await read(keys.data()), await read(keys.last_good())
        owners = await read(keys.owner())
        for ownership, group in ((Ownership.OWNED, records), (Ownership.KEPT, kept)):
            for record in group:
                status, last_good = statuses.get(record.id), last_goods.get(record.id)
                self.adopt(
                    record,
                    DataStatus.model_validate_json(status[0]) if status else _NO_DATA_YET,
                    parse_last_good(last_good[0]) if last_good else _NEVER_STARTED,
                    owners.get(record.id, ("", ABSENT))[1],
                    ownership,
                    awaits_survey=True,
                )

    def adopt(
        self,
        record: InstanceRecord,
        status: DataStatus = _NO_DATA_YET,
        last_good: LastGood = _NEVER_STARTED,
        revision: int = ABSENT,
        ownership: Ownership = Ownership.OWNED,
        *,
        awaits_survey: bool = False,
    ) -> Instance:
        state = InstanceState(self._settings, record, status, last_good, revision)
        state.ownership, state.awaits_survey = ownership, awaits_survey
        instance = self.owned[record.id] = Instance(self, state)
        if stored := state.stored_snapshot:
            self.services.meter.note_size(record, stored.size)
        if self._is_shutting_down:
            instance.post(m.ShutDown())
        return instance

    def is_own(self, instance_id: str) -> bool:
        """A single box owns every instance, from the moment that it is declared."""
        if instance := self.owned.get(instance_id):
            return instance.state.ownership not in (Ownership.RELEASING, Ownership.RELEASED)
        return self.effects.fleet is None

    def declare(self, spec: RunSpec) -> RunSpec:
        """Tell an instance what to run, if that is news. Returns the spec as it applies there."""
        if (instance := self.owned.get(spec.instance.id)) is None:
            status = self.first_statuses.pop(spec.instance.id, _NO_DATA_YET)
            instance = self.adopt(spec.instance, status)
        spec = spec.after(instance.state.last_good.release)
        if spec != instance.state.declared:
            if self.effects.fleet is None:
                self.effects.records_in_store.missing.add(spec.instance.id)
            instance.post(m.Declared(spec))
        return spec

    async def delete(self, record: InstanceRecord, *, purge: bool) -> None:
        """Stop an instance, and keep or destroy its data. A purge also works for another box's."""
        if instance := self.owned.get(record.id):
            await instance.ask(m.Delete(purge))
        elif purge:
            await self.effects.purge(record)

    async def survey(self) -> None:
        """Find, in a few jobs, which of the loaded sleepers need no closer look."""
        waiting = [one for one in self.owned.values() if one.state.awaits_survey]
        starts = range(0, len(waiting), _SURVEYED_AT_ONCE)
        await all_of(self._survey(waiting[at : at + _SURVEYED_AT_ONCE]) for at in starts)

    async def _survey(self, batch: list[Instance]) -> None:
        states = [one.state for one in batch]
        copies = [(s.record.app_id, s.record.id, s.status.stored, s.status.dropped) for s in states]
        run, layout = self.services.jobs.run, self.services.layout
        sizes = await run(Priority.BACKGROUND, sizes_if_saved, layout, copies)
        for instance, size in zip(batch, sizes, strict=True):
            status = instance.state.status
            instance.post(m.Surveyed(None if status.replica or status.log_is_ahead else size))

    def tell_all(self, event: m.Event) -> None:
        for instance in list(self.owned.values()):
            instance.post(event)

    def background_work(self) -> set[object]:
        """The ticks, commands, holds and migrations that are open."""
        apps = (app for instance in self.awake.values() for app in instance.processes.values())
        requests = (request for app in apps for request in app.open_requests)
        work: set[object] = {one for one in requests if one.door.counts and one.door is not VISITOR}
        for instance in self.owned.values():
            if (start := instance.state.start) and start.stage is Stage.MIGRATING:
                work.add(instance)
        return work

    def cut_all(self) -> None:
        for instance in self.owned.values():
            for app in instance.processes.values():
                app.cut()

    async def shut_down(self) -> None:
        """Admit nothing more, let open work finish, and stop every process."""
        self._is_shutting_down = True
        self.store_health.try_again_now()
        self.tell_all(m.ShutDown())
        await self.builds.tasks.cancel()
        await self.until_each(lambda state: state.is_down)
        self.flush_request_logs(self.owned.values())

    async def until_each(self, holds: Callable[[InstanceState], bool]) -> None:
        for instance in list(self.owned.values()):
            await instance.until(holds)

    def unsaved(self) -> list[InstanceRecord]:
        """The instances of which this box may have more than the store."""
        states = (instance.state for instance in self.owned.values())
        return [state.record for state in states if state.is_responsible and not state.is_safe]

    def note_step(self, instance: Instance, before: InstanceState) -> None:
        """Keep the tables, the admission and the meter in line with an instance's new state."""
        state, id = instance.state, before.record.id
        if state.declared is not before.declared or state.ownership is not before.ownership:
            self._update_routes(instance, before)
        if state.serving is not before.serving:
            self.awake.pop(id, None)
            if state.serving:
                self.awake[id] = instance
                self.sweep_wakeup.set_soon()
        self.admission.note_sleep(instance)
        if before.start and not (state.start and state.start.stage is not Stage.SAVING):
            self.admission.free_slot(instance)
        if state.process not in (before.process, State.WAKING, State.AWAKE):
            self.sweep_wakeup.set()
        if state.ownership is Ownership.GONE and self.owned.get(id) is instance:
            del self.owned[id]
        elif state.status.stored != before.status.stored and (stored := state.stored_snapshot):
            self.services.meter.note_size(state.record, stored.size)
        if state.is_safe and not before.is_safe:
            for listener in self.on_saved:
                listener()

    def _update_routes(self, instance: Instance, before: InstanceState) -> None:
        state = instance.state
        for host in before.record.hosts:
            if self.routes.get(host) is instance:  # another may have taken it over already
                del self.routes[host]
        if state.declared and state.ownership in _ROUTED:
            self.routes.update(dict.fromkeys(state.record.hosts, instance))
        if state.declared and state.ownership is not Ownership.GONE:
            self.living[state.record.id] = instance
        elif self.living.get(state.record.id) is instance:
            del self.living[state.record.id]
        if state.serving:
            self.sweep_wakeup.set()
