"""What an instance should be running, gathered from its declarations."""

import hashlib
import json
from dataclasses import dataclass

from carlos.core.records import App, InstanceRecord, Release


@dataclass(frozen=True, slots=True)
class Blueprint:
    app: App
    instance: InstanceRecord
    release: Release | None

    @property
    def version(self) -> str | None:
        return self.release.version if self.release else None

    @property
    def has_sidecar(self) -> bool:
        if self.release and self.release.procfile:
            return "sidecar" in self.release.procfile
        return self.app.sidecar

    @property
    def migration(self) -> str | None:
        """The id of its release, if that has a `release:` line."""
        release = self.release
        return release.id if release and "release" in (release.procfile or ()) else None

    @property
    def signature(self) -> str:
        """The same for any two that run alike."""
        settings = json.dumps(self._launch_settings(), sort_keys=True)
        return hashlib.sha256(settings.encode()).hexdigest()

    def with_release(self, release: Release) -> "Blueprint":
        return Blueprint(self.app.but(release_id=release.id), self.instance, release)

    def runs_like(self, other: "Blueprint") -> bool:
        """Whether a process started from one can stand for the other."""
        return self is other or self._launch_settings() == other._launch_settings()

    def _launch_settings(self) -> tuple[object, ...]:
        app = self.app
        scopes = [(scope.env, scope.secrets, scope.restarts) for scope in (app, self.instance)]
        # Signatures are stored, so these must leave one unchanged where they are not set.
        optional = filter(None, (app.memory, self.instance.domains, not app.replicate))
        return app.release_id, app.sidecar, app.health, scopes, *optional
