"""The declarations in memory, and which of them a change touches."""

from collections import defaultdict

from carlos.catalog import keys
from carlos.core.blueprint import Blueprint
from carlos.core.records import App, InstanceRecord, Release


class Mirror:
    def __init__(self) -> None:
        self.apps: dict[str, App] = {}
        self.instances: defaultdict[str, dict[str, InstanceRecord]] = defaultdict(dict)
        self._releases: dict[str, Release] = {}
        self.changed_apps: set[str] = set()
        self.changed_instances: set[tuple[str, str]] = set()

    def apply(self, key: str, value: str | None) -> None:
        *_, parent, own = key.split("/")
        if key.startswith(keys.APPS):
            if value is None:
                self.apps.pop(own, None)
                self.instances.pop(own, None)
            else:
                self.apps[own] = App.model_validate_json(value)
                self.changed_apps.add(own)
        elif key.startswith(keys.RELEASES):
            if value is None:
                self._releases.pop(own, None)
            else:
                self._releases[own] = Release.model_validate_json(value)
        elif key.startswith(keys.INSTANCES):
            if value is None:
                self.instances[parent].pop(own, None)
            else:
                self.instances[parent][own] = InstanceRecord.model_validate_json(value)
                self.changed_instances.add((parent, own))

    def blueprint(self, app: App, instance: InstanceRecord) -> Blueprint:
        return Blueprint(app, instance, self._releases.get(app.release_id or ""))

    def take_changes(self) -> tuple[list[App], list[Blueprint]]:
        """The apps that changed, and every instance that a change bears on."""
        touched = self.changed_instances | {
            (app_id, instance_id)
            for app_id in self.changed_apps
            for instance_id in self.instances[app_id]
        }
        apps = [self.apps[app_id] for app_id in self.changed_apps if app_id in self.apps]
        blueprints = [
            self.blueprint(self.apps[app_id], self.instances[app_id][instance_id])
            for app_id, instance_id in touched
            if app_id in self.apps and instance_id in self.instances[app_id]
        ]
        self.changed_apps, self.changed_instances = set(), set()
        return apps, blueprints
