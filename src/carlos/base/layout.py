"""Where everything lies in a box's data directory."""

import os
from dataclasses import dataclass
from pathlib import Path

DATABASE_NAME = "app.db"
HOME_NAME = ".home"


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
    def home(self) -> Path:
        return self.data / HOME_NAME

    @property
    def temporary(self) -> Path:
        return self.root / "tmp"

    @property
    def old_home(self) -> Path:
        """Where version 1 of the data directory had both $HOME and $TMPDIR."""
        return self.root / "scratch"

    @property
    def output(self) -> Path:
        return self.root / "output.log"

    @property
    def requests(self) -> Path:
        return self.root / "requests.log"

    @property
    def label(self) -> Path:
        return self.root / "copy.json"

    @property
    def awake(self) -> Path:
        return self.root / "awake"

    @property
    def basis(self) -> Path:
        return self.root / "stored-manifest.json"

    @property
    def outbox(self) -> Path:
        return self.root / "outbox"

    @property
    def staged(self) -> Path:
        return self.root / "staged"

    @property
    def plan(self) -> Path:
        return self.staged / "plan.json"

    @property
    def undo(self) -> Path:
        return self.root / "undo"

    @property
    def set_aside(self) -> Path:
        return self.root / "set-aside"


@dataclass(frozen=True)
class BuildPaths:
    root: Path

    @property
    def code(self) -> Path:
        return self.root / "code"

    @property
    def venv(self) -> Path:
        """A link to one of the app's environments, if the release needs one."""
        return self.root / "venv"

    @property
    def python(self) -> Path:
        """A link to the interpreter's installation, if that is not the box's own."""
        return self.root / "python"

    @property
    def home(self) -> Path:
        """What the build left in its $HOME."""
        return self.root / "home"

    @property
    def tools(self) -> Path:
        """Where `npm install -g` puts programs."""
        return self.root / "tools"

    @property
    def seeds(self) -> Path:
        """The release's files at the paths that belong to instances."""
        return self.root / "seeds"

    @property
    def folders(self) -> Path:
        """A copy of `code` for each awake instance, if some paths belong to instances."""
        return self.root / "folders"

    @property
    def readable(self) -> list[Path]:
        """What the release's processes may read."""
        python = (
            ("bin", "lib", "include", "ssl", "share/zoneinfo") if self.python.is_symlink() else ()
        )
        return [self.root, self.venv, *(self.python / name for name in python)]

    @property
    def record(self) -> Path:
        return self.root / "built.json"

    @property
    def fence(self) -> dict[Path, bytes]:
        """The files that stop uv from searching above a build, with their contents.

        uv searches every parent directory for settings, a workspace and a Python version. A
        workspace here would hide the release's uv.toml, and a .python-version would mislead pyenv.
        --no-config would drop the box's settings too.
        """
        return {
            self.root / "pyproject.toml": b"[tool.uv]\nmanaged = false\n",
            self.root / ".python-versions": b"",
        }

    @property
    def stand_in(self) -> InstancePaths:
        return InstancePaths(self.root / "stand-in")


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
        self.meter = self.box / "meter.db"
        self.audit = self.box / "audit.db"
        self.webhooks = self.box / "webhooks"
        self.caddy = self.box / "caddy"
        self.running = self.box / "running"
        self.sockets = self.box / "sockets"
        self.incoming = self.box / "incoming"
        self.library = self.box / "library"
        self.pythons = self.box / "pythons"
        self.reserve = self.box / "reserve"
        self.disk = self.box / "disk"  # only in a fleet: its id there
        self.progress = self.box / "progress"
        self.link = self.box / "link.pem"
        self.meters = self.box / "meters"
        self.imported = self.box / "imported"
        self.attachment = self.box / "store"
        self.default_store = self.root / "store"
        self.apps = self.root / "apps"

    def app(self, app_id: str) -> Path:
        return self.apps / app_id

    def releases(self, app_id: str) -> Path:
        return self.app(app_id) / "releases"

    def release(self, app_id: str, release_id: str) -> Path:
        return self.releases(app_id) / release_id

    def executable(self, app_id: str, release_id: str) -> Path:
        return self.release(app_id, release_id) / "app"

    def source(self, app_id: str, release_id: str) -> Path:
        return self.release(app_id, release_id) / "source.tar"

    def builds(self, app_id: str) -> Path:
        return self.app(app_id) / "builds"

    def build(self, app_id: str, release_id: str) -> BuildPaths:
        return BuildPaths(self.builds(app_id) / release_id)

    def environments(self, app_id: str) -> Path:
        return self.app(app_id) / "environments"

    def fixed_ports(self, app_id: str) -> Path:
        return self.app(app_id) / "fixed-ports"

    def package_cache(self, app_id: str) -> Path:
        return self.app(app_id) / "package-cache"

    def instances(self, app_id: str) -> Path:
        return self.app(app_id) / "instances"

    def instance(self, app_id: str, instance_id: str) -> InstancePaths:
        return InstancePaths(self.apps.joinpath(app_id, "instances", instance_id))
