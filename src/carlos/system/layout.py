"""Where everything lies in a box's data directory."""

import os
from dataclasses import dataclass
from pathlib import Path

DATABASE_NAME = "app.db"


def default_data_directory() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "carlos").expanduser()


@dataclass(frozen=True)
class InstancePaths:
    root: Path

    @property
    def data(self) -> Path:
        return self.root / "data"

    @property
    def database(self) -> Path:
        return self.data / DATABASE_NAME

    @property
    def scratch(self) -> Path:
        return self.root / "scratch"

    @property
    def output(self) -> Path:
        return self.root / "output.log"


class Layout:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()
        self.format = self.root / "format"
        self.box = self.root / "box"
        self.lock = self.box / "lock"
        self.address = self.box / "address"
        self.operator_token = self.box / "operator-token"
        self.secret_key = self.box / "secret.key"
        self.catalog = self.box / "catalog.db"
        self.registry = self.box / "registry.db"
        self.journal = self.box / "journal.db"
        self.running = self.box / "running"
        self.sockets = self.box / "sockets"
        self.incoming = self.box / "incoming"

    def app(self, app_id: str) -> Path:
        return self.root / "apps" / app_id

    def releases(self, app_id: str) -> Path:
        return self.app(app_id) / "releases"

    def executable(self, app_id: str, release_id: str) -> Path:
        return self.releases(app_id) / release_id / "app"

    def instance(self, app_id: str, instance_id: str) -> InstancePaths:
        return InstancePaths(self.app(app_id) / "instances" / instance_id)
