"""What an instance should be running, gathered from its declarations."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass

from carlos.model.project_settings import applied
from carlos.model.records import App, InstanceRecord, Pin, Release, Schedule


@dataclass(frozen=True, slots=True)
class RunSpec:
    app: App
    instance: InstanceRecord
    release: Release | None

    @property
    def version(self) -> str | None:
        return self.release.version if self.release else None

    @property
    def sidecars(self) -> list[str]:
        """The names of the processes that run beside the web process."""
        if self.release and (lines := self.release.procfile):
            return ["sidecar"] * ("sidecar" in lines) + self.release.plan.workers
        return ["sidecar"] * self.app.sidecar

    @property
    def is_static(self) -> bool:
        return self.release is not None and self.release.is_static

    @property
    def schedules(self) -> dict[str, Schedule]:
        return self.app.active_schedules if self.instance.gets_timers and not self.is_static else {}

    def migrations_after(self, done: Collection[str]) -> list[Release]:
        """The releases whose `release:` lines have yet to run, given the ids of those that have."""
        owed = [
            past.release
            for past in self.app.past_migrations
            if past.replaced_at > self.instance.data_began
        ]
        owed += [self.release] if self.release and self.release.migration else []
        return [release for release in owed if release.id not in done]

    @property
    def signature(self) -> str:
        """A stored hash that is equal for any two specs that run alike."""
        settings = json.dumps(self._launch_settings(), sort_keys=True)
        return hashlib.sha256(settings.encode()).hexdigest()

    def has_release(self, release: Release | None) -> bool:
        return release is not None and release.id == self.app.release_id

    def with_release(self, release: Release) -> "RunSpec":
        """This spec with an earlier release, and without the migrations of later releases."""
        earlier = [p for p in self.app.past_migrations if p.release.created_at < release.created_at]
        app = self.app.but(release_id=release.id, past_migrations=earlier)
        return RunSpec(app, self.instance, release)

    def with_pin(self, pin: Pin) -> "RunSpec":
        """This spec as it would be if the app had the pin's release and its settings."""
        app, release = self.app, pin.release
        if release.settings != app.project_settings:  # or a member's later changes would be lost
            app = applied(app, release.settings)
        app = app.but(release_id=release.id, past_migrations=pin.past_migrations)
        return RunSpec(app, self.instance, release)

    def after(self, last_good: Release | None) -> "RunSpec":
        """This spec for an instance that last answered on a release.

        If that release's rollout has stopped, the instance keeps it, as its data has migrated.
        """
        rollout = self.app.current_rollout
        if rollout and rollout.stop and last_good and not self.instance.pin:
            for pin in rollout.stopped_releases:
                if pin.release.id == last_good.id:
                    return self.with_pin(pin)
        return self

    def runs_like(self, other: "RunSpec") -> bool:
        """Whether a process that was started from this spec can serve for `other`."""
        return self is other or self._launch_settings() == other._launch_settings()

    def _launch_settings(self) -> tuple[object, ...]:
        app = self.app
        scopes = [(scope.env, scope.secrets, scope.restarts) for scope in (app, self.instance)]
        # Signatures are stored, so these must leave one unchanged where they are not set.
        optional = filter(None, (app.memory, self.instance.domains, not app.replicate))
        limits = [(app.disk, app.cpu)] if app.disk or app.cpu else []
        return app.release_id, app.sidecar, app.health, scopes, *optional, *limits
