"""What the edge is told of an instance's static files, and the builds that hold them."""

import asyncio
from typing import NamedTuple

from carlos.base.tasks import Tasks
from carlos.db.journal.journal import EventKind
from carlos.engine.effects import Effects
from carlos.engine.instance import Instance
from carlos.model.errors import CarlosError, Closed, Unavailable
from carlos.model.records import App, Release
from carlos.model.screen import Screened
from carlos.model.times import back_off


class _Failure(NamedTuple):
    reason: str
    in_a_row: int
    retry_at: float


class Builds:
    """Provides releases for their files' sake, as a wake would. Visitors share one attempt."""

    def __init__(self, effects: Effects) -> None:
        self.services = effects.services
        self.tasks = Tasks()
        self.failures: dict[str, _Failure] = {}  # by release id
        self._runtime = effects.runtime
        self._provided: set[str] = set()
        self._attempts: dict[str, asyncio.Task[None]] = {}

    async def provide(self, instance: Instance, release: Release) -> None:
        """Raises Unavailable if the release cannot be fetched or built."""
        if release.id in self._provided:
            return
        failure, now = self.failures.get(release.id), self.services.clock.monotonic()
        if release.id not in self._attempts and not (failure and failure.retry_at > now):
            attempt = self._attempt(instance, instance.declared.app, release)
            self._attempts[release.id] = self.tasks.spawn(attempt, f"the build of {release.id}")
        if task := self._attempts.get(release.id):
            await asyncio.wait([task])
        if release.id not in self._provided:
            failure = self.failures.get(release.id)
            raise Unavailable(failure.reason) if failure else Closed()

    async def _attempt(self, instance: Instance, app: App, release: Release) -> None:
        try:
            await self._runtime.provide(app, release)
            self._provided.add(release.id)
            self.failures.pop(release.id, None)
        except (CarlosError, OSError) as error:
            count = self.failures[release.id].in_a_row + 1 if release.id in self.failures else 1
            reason = f"the files of version {release.version} could not be built: {error}"
            retry_at = self.services.clock.monotonic() + back_off(count)
            self.failures[release.id] = _Failure(reason, count, retry_at)
            instance.log(EventKind.TROUBLE, message=reason)
        finally:
            del self._attempts[release.id]

    def failure_of(self, instance: Instance) -> str | None:
        """Why an instance's files cannot be served."""
        failure = self.failures.get(instance.declared.app.release_id or "")
        return failure.reason if failure else None


class StaticFiles:
    """One release's files at one instance. Serving them is no activity of that instance."""

    __slots__ = ("_builds", "_instance", "release")

    def __init__(self, builds: Builds, instance: Instance, release: Release) -> None:
        self._builds = builds
        self._instance = instance
        self.release = release

    def blocks(self, target: bytes) -> bool:
        screen = self._instance.screen
        return screen is not None and screen.judge(b"GET", target) is Screened.BLOCKED

    async def root(self) -> str:
        await self._builds.provide(self._instance, self.release)
        return str(self._builds.services.layout.build(self.release.app_id, self.release.id).code)

    def count(self, sent: int) -> None:
        self._builds.services.meter.note_response(self._instance.state.record, sent)
