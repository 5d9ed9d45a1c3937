"""What an instance should be running, gathered from its declarations."""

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

    def with_release(self, release: Release) -> "Blueprint":
        return Blueprint(self.app.but(release_id=release.id), self.instance, release)

    def runs_like(self, other: "Blueprint") -> bool:
        """Whether a process started from one can stand for the other."""
        return self is other or self._launch_settings() == other._launch_settings()

    def _launch_settings(self) -> tuple[object, ...]:
        return self.app.release_id, self.app.sidecar, self.app.health, self.instance.env
