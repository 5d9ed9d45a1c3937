"""Starts and retires an instance's processes. The states around that are the lifecycle's."""

import logging
from dataclasses import dataclass, field

from carlos.activator.instance import Instance
from carlos.activator.standings import Standings
from carlos.activator.worker import Worker
from carlos.core.blueprint import Blueprint
from carlos.core.errors import CarlosError, Unavailable
from carlos.core.records import Setback, Standing
from carlos.core.timeouts import Timeouts
from carlos.journal import EventKind, Journal
from carlos.process import (
    Process,
    Server,
    StartFailed,
    Supervisor,
    hint_at_refusal,
    run_to_success,
    until_ready,
)
from carlos.runtime import Runtime
from carlos.storage import Storage
from carlos.system.clock import Clock
from carlos.system.tasks import Tasks

log = logging.getLogger(__name__)

_BAD_REQUEST = 400  # what Django and others answer for a host that they do not allow


class _RefusesRequests(StartFailed):
    pass


@dataclass
class _Attempt:
    blueprint: Blueprint
    migrates: bool = False
    process: Process | None = None  # the latest
    worker: Worker | None = None


@dataclass
class Crew:
    runtime: Runtime
    storage: Storage
    standings: Standings
    journal: Journal
    clock: Clock
    timeouts: Timeouts
    _tasks: Tasks = field(default_factory=Tasks)

    async def boot(self, instance: Instance, *, alone: bool) -> Worker | None:
        """A new process that answers, or None with the failure noted.

        One that starts `alone` opens the data first, and migrates it if need be. If it fails where
        it left nothing else to serve, the instance is set back to what it ran before.
        """
        attempt = _Attempt(instance.blueprint)
        instance.booting = attempt.blueprint
        try:
            await self._start(instance, attempt, alone=alone)
        except BaseException as error:
            if attempt.worker:
                self.retire_soon(instance, attempt.worker)
            if not isinstance(error, Exception):
                raise
            instance.booting = None
            await self._note_failed_start(instance, attempt, error, alone=alone)
            return None
        finally:
            instance.booting = None
        return attempt.worker

    async def vacate(self, instance: Instance, *, clean: bool) -> None:
        """End every process, and hand the data back."""
        for worker in list(instance.workers):
            self.retire_soon(instance, worker)
        while instance.workers:
            await instance.changed()
        await self.runtime.close(instance.blueprint)
        await self.storage.close(instance.record, clean=clean)
        instance.announce()

    def retire_soon(self, instance: Instance, worker: Worker) -> None:
        self._tasks.spawn(self.retire(instance, worker), f"retiring {instance.record.host}")

    async def retire(self, instance: Instance, worker: Worker) -> None:
        try:
            await worker.retire(self.timeouts.drain)
        finally:
            instance.workers.discard(worker)
            instance.announce()

    def start_sidecar(self, instance: Instance, worker: Worker) -> None:
        if worker.blueprint.has_sidecar:
            worker.sidecar = Supervisor(
                lambda: self.runtime.start_sidecar(worker.blueprint, worker.server),
                lambda ending: self.trouble(instance, f"the sidecar {ending}"),
            )

    def trouble(self, instance: Instance, message: str) -> None:
        self.journal.record(instance.record, EventKind.TROUBLE, message=message)

    async def _start(self, instance: Instance, attempt: _Attempt, *, alone: bool) -> None:
        blueprint = attempt.blueprint
        await self.runtime.prepare(blueprint)
        if (previous := instance.standing.release) and not blueprint.has_release(previous):
            await self.runtime.supersede(blueprint, previous)
        if alone:
            await self.storage.open(blueprint)
            await self.runtime.open(blueprint)
            attempt.migrates = self.storage.must_migrate(blueprint)
        try:
            if attempt.migrates:
                await self._migrate(instance, attempt)
            server = await self._serve(instance, attempt)
        except StartFailed:
            await self.runtime.require_release_untouched(blueprint, ready=False)
            raise
        await self.runtime.require_release_untouched(blueprint, ready=True)

        trial = instance.trial if instance.trial and instance.trial.is_in(blueprint) else None
        healthy_path = None if server.last_probe == _BAD_REQUEST else blueprint.app.health
        is_change = trial or not blueprint.has_release(instance.standing.release)
        if (
            is_change
            and not healthy_path
            and instance.standing.healthy_path == blueprint.app.health
        ):
            raise _RefusesRequests(
                f"answered GET {blueprint.app.health} with 400, where it did not before",
                f"does it allow the host {blueprint.instance.host}? If 400 is right for that path, "
                "name another with `carlos apps set --health`",
            )
        if trial:
            await trial.commit()
        setback = instance.standing.setback
        still_set_back = setback and setback.instead == blueprint.signature
        standing = Standing(
            release=blueprint.release,
            setback=setback if still_set_back else None,
            healthy_path=healthy_path,
        )
        await self.standings.store(instance.record.id, standing)
        if attempt.migrates:
            await self.storage.keep_migration(blueprint)
        instance.standing = standing

    async def _serve(
        self, instance: Instance, attempt: _Attempt, failed: Server | None = None
    ) -> Server:
        """Only a plain start's failure counts."""
        blueprint = attempt.blueprint
        server = self.runtime.start_server(blueprint, may_be_warm=failed is None)
        attempt.worker, attempt.process = Worker(blueprint, server), server.process
        instance.workers.add(attempt.worker)
        try:
            await until_ready(server, blueprint.app.health, self.timeouts.ready)
        except StartFailed as error:
            if server.kind == "plain":
                raise
            self.trouble(instance, f"a {server.kind} start {error}; trying a plain one")
            await self.retire(instance, attempt.worker)
            return await self._serve(instance, attempt, server)
        self.runtime.note_ready(blueprint, server, failed)
        return server

    async def _migrate(self, instance: Instance, attempt: _Attempt) -> None:
        blueprint = attempt.blueprint
        # For the next box to find, if this one goes down meanwhile.
        reason = f"the migration to version {blueprint.version} was interrupted"
        if interrupted := _set_back(instance, blueprint, reason, ""):
            await self.standings.store(instance.record.id, interrupted)
        for release in self.storage.migrations_owed(blueprint):
            is_missed = not blueprint.has_release(release)
            of_its_time = blueprint.with_release(release) if is_missed else blueprint
            if is_missed:
                await self.runtime.prepare(of_its_time)
            self.journal.record(instance.record, EventKind.MIGRATING, version=release.version)
            attempt.process = self.runtime.start_migration(of_its_time)
            if failure := await run_to_success(attempt.process, self.timeouts.migrate):
                line = "its release: line"
                if is_missed:
                    line = f"the release: line of version {release.version}, which it had missed,"
                raise StartFailed(f"could not migrate: {line} {failure}")

    async def _note_failed_start(
        self, instance: Instance, attempt: _Attempt, error: Exception, *, alone: bool
    ) -> None:
        if not isinstance(error, CarlosError | OSError):
            log.error("%s: a start failed unexpectedly", instance.record.host, exc_info=error)
        blueprint, process = attempt.blueprint, attempt.process
        reason = f"version {blueprint.version} {error}" if process else str(error)
        output = process.last_output() if process else getattr(error, "output", "")
        if process and (hint := hint_at_refusal(output)):
            reason += f"; {hint}"
        instance.fail(blueprint, reason, output, self.clock.monotonic(), crash=False)
        self.trouble(instance, str(instance.failure))

        if not alone:
            instance.failed_overlap = blueprint.signature
        is_change = (
            instance.last_served is not None
            or isinstance(error, _RefusesRequests)
            or self.storage.must_migrate(blueprint)
            or instance.failed_overlap == blueprint.signature
        )
        blames_data = isinstance(error, Unavailable)  # which no other version would mend
        standing = _set_back(instance, blueprint, reason, output)
        if standing and alone and is_change and not blames_data:
            instance.standing = standing
            instance.aim()
            await self.standings.store(instance.record.id, standing)


def _set_back(instance: Instance, failed: Blueprint, reason: str, output: str) -> Standing | None:
    """None if there is nothing to go back to."""
    fallback = instance.fallback
    if instance.is_set_back:  # so it is the fallback that failed, perhaps on a new variable
        fallback = instance.last_served
    if fallback is None or fallback.runs_like(failed):
        return None
    setback = Setback(
        signature=instance.wanted.signature,
        instead=fallback.signature,
        reason=reason,
        output=output,
    )
    return instance.standing.but(setback=setback)
