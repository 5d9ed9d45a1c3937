"""The declarations in memory, and which of them a change touches."""

from collections import defaultdict
from collections.abc import Iterable

from carlos.db.catalog import keys
from carlos.db.catalog.interface import Catalog, Entry, load_all
from carlos.model.names import OPERATOR
from carlos.model.records import Account, App, InstanceRecord, Release
from carlos.model.run_spec import RunSpec


class Declarations:
    def __init__(self) -> None:
        self.apps: dict[str, App] = {}
        self.releases: dict[str, Release] = {}
        self.instances: dict[str, InstanceRecord] = {}
        self.hosts: dict[str, InstanceRecord] = {}  # of those that are not being deleted
        self._of_app: defaultdict[str, set[str]] = defaultdict(set)
        self.changed_apps: set[str] = set()
        self.changed_instances: set[str] = set()

    def refill(self, entries: Iterable[Entry]) -> None:
        for table in (self.apps, self.releases, self.instances, self.hosts, self._of_app):
            table.clear()
        for entry in entries:
            self.apply(entry.key, entry.value)

    def apply(self, key: str, value: str | None) -> None:
        own = key.rpartition("/")[2]
        if key.startswith(keys.APPS):
            if value is None:
                self.apps.pop(own, None)
                self._of_app.pop(own, None)
            else:
                self.apps[own] = App.model_validate_json(value)
                self.changed_apps.add(own)
        elif key.startswith(keys.RELEASES):
            if value is None:
                self.releases.pop(own, None)
            else:
                self.releases[own] = Release.model_validate_json(value)
        elif key.startswith(keys.INSTANCES):
            self._drop_instance(own)
            if value is not None:
                self._add_instance(InstanceRecord.model_validate_json(value))

    def living(self, app_id: str) -> list[InstanceRecord]:
        records = map(self.instances.__getitem__, sorted(self._of_app.get(app_id, ())))
        return [record for record in records if not record.deletion]

    def is_living(self, instance_id: str) -> bool:
        app = (record := self.instances.get(instance_id)) and self.apps.get(record.app_id)
        return bool(record and app and not (record.deletion or app.deletion))

    def spec(self, instance: InstanceRecord) -> RunSpec:
        app = self.apps[instance.app_id]
        spec = RunSpec(app, instance, self.releases.get(app.release_id or ""))
        return spec.with_pin(instance.pin) if instance.pin else spec

    def take_changes(self) -> tuple[list[App], list[RunSpec]]:
        """The apps that changed since the last call, and the specs of affected instances."""
        apps = [self.apps[app_id] for app_id in self.changed_apps if app_id in self.apps]
        touched = self.changed_instances.union(*(self._of_app[app.id] for app in apps))
        records = filter(None, map(self.instances.get, touched))
        self.changed_apps, self.changed_instances = set(), set()
        return apps, [self.spec(record) for record in records if record.app_id in self.apps]

    def _add_instance(self, record: InstanceRecord) -> None:
        self.instances[record.id] = record
        self._of_app[record.app_id].add(record.id)
        self.changed_instances.add(record.id)
        if not record.deletion:
            self.hosts.update(dict.fromkeys(record.hosts, record))

    def _drop_instance(self, instance_id: str) -> None:
        if (record := self.instances.pop(instance_id, None)) is None:
            return
        for host in record.hosts:
            if self.hosts.get(host) is record:
                del self.hosts[host]
        self._of_app[record.app_id].discard(instance_id)
        app = self.apps.get(record.app_id)
        if app and app.deletion and not self._of_app[app.id]:
            self.changed_apps.add(app.id)  # its deletion was waiting for this one


async def has_members(catalog: Catalog) -> bool:
    """Whether there is any account but the operator's."""
    accounts = await load_all(catalog, keys.account(), Account)
    return any(stored.record.name != OPERATOR for stored in accounts)
