"""The variables that a member's code is given."""

import os
import re
import secrets
from pathlib import Path

from carlos.base import files
from carlos.base.layout import InstancePaths, Layout
from carlos.base.process.launcher import Environment
from carlos.base.process.networks import Account
from carlos.base.process.server import Place
from carlos.base.vault import Vault
from carlos.model.addresses import Site
from carlos.model.records import App, Configurable, Release
from carlos.model.run_spec import RunSpec
from carlos.model.warmth import read_at_start
from carlos.runtime.detection import django
from carlos.runtime.releases import installers
from carlos.runtime.templates import PACKAGE

_NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}
# The URLs of databases.
_OF_A_SERVER = re.compile(
    r"(?i)((postgres|mysql|mariadb|mssql|mongodb|redis|amqp|libsql)[\w+]*://|sqlite[\w+]*://[^/])"
)
_OF_A_FILE = re.compile(r"sqlite[\w+]*:|file:|[^:=]+\.(db|sqlite3?)$")
_REFERENCE = re.compile(r"\$(CARLOS_\w+)|\$\{(CARLOS_\w+)\}")


class Environments:
    def __init__(
        self, layout: Layout, site: Site, vault: Vault, shares_credentials: bool = False
    ) -> None:
        self._shares_credentials = shares_credentials
        self._layout = layout
        self._site = site
        self._vault = vault
        self.operator_id: str | None = None  # of that account

    def account_of(self, app: App) -> Account:
        return Account(app.account_id, is_operator=app.account_id == self.operator_id)

    def gives_credentials_to(self, app: App) -> bool:
        """Whether its builds get the operator's credentials for package indexes."""
        return self._shares_credentials or self.account_of(app).is_operator

    def install_library(self) -> None:
        """Put `carlos.app` and the box's other code for apps where releases can import them."""
        package, library = Path(__file__).parents[1], self._layout.library
        copies = {library / "carlos" / name: package / name for name in ("__init__.py", "app.py")}
        for folder, name in (("base/sandbox", PACKAGE), ("runtime/carlos_django", "carlos_django")):
            copies |= {library / name / path.name: path for path in package.glob(f"{folder}/*.py")}
        for copy, original in copies.items():
            if not copy.exists() or copy.read_bytes() != original.read_bytes():
                files.write(copy, original.read_bytes())

    def token(self, spec: RunSpec) -> str:
        instance = spec.instance
        return self._vault.unseal(instance.sealed_admin_token, or_stand_in=instance.key_lost)

    def of_instance(
        self, spec: RunSpec, release: Release, folder: Path, sockets: Path, **more: str
    ) -> Environment:
        instance = spec.instance
        paths = self._layout.instance(instance.app_id, instance.id)
        key = self._vault.unseal(instance.sealed_instance_key, or_stand_in=instance.key_lost)
        return self._assemble(
            self._base(release, folder) | _homes(sockets) | _defaults(spec.app, release),
            instance.scopes(spec.app),
            self._where(instance.hosts, paths) | more,
            {"CARLOS_ADMIN_TOKEN": self.token(spec), "CARLOS_INSTANCE_KEY": key},
        )

    def of_template(self, app: App, release: Release) -> Environment:
        """A template's variables: only what Python needs, with no secret or instance's value."""
        return Environment(self._base(release) | _NO_BYTECODE | read_at_start(app.env))

    def of_build(self, app: App, release: Release, links: Path) -> Environment:
        """A build's variables.

        A build loads the app's settings, so it gets a throwaway value for all that they may read.
        """
        build = self._layout.build(app.id, release.id)
        defaults = _defaults(app, release)
        for name in ("NODE_ENV", *_NO_BYTECODE):
            defaults.pop(name, None)
        # A build has its development tools, even if the member has set NODE_ENV=production.
        for_node = {"npm_config_include": "dev", "YARN_PRODUCTION": "false"}
        for_node["npm_config_prefix"] = str(build.tools)
        indexes = installers.variables(with_credentials=self.gives_credentials_to(app))
        base = self._base(release) | indexes | _homes(links) | defaults | for_node
        return self._standing_in(base, app, release)

    def of_trial(self, app: App, release: Release, links: Path, place: Place) -> Environment:
        """The variables of a trial start, which must reach no real database or paid service."""
        build = self._layout.build(app.id, release.id)
        base = self._base(release, build.stand_in.root / "project") | _homes(links)
        base |= _defaults(app, release) | place.variables | {"HOME": str(links / "tmp")}
        env = app.env | {name: secrets.token_hex(32) for name in app.secrets}
        for name, value in env.items():
            if _OF_A_SERVER.match(value) or (
                name == "DATABASE_URL" and not _OF_A_FILE.match(value)
            ):
                env[name] = release.plan.database_url
        return self._standing_in(base, app.but(env=env, secrets={}), release)

    def stand_in_headers(self, app: App) -> dict[str, str]:
        return dict(self._site.headers(f"{app.name}.{self._site.domain}"))

    def _standing_in(self, base: dict[str, str], app: App, release: Release) -> Environment:
        paths = self._layout.build(app.id, release.id).stand_in
        return self._assemble(
            base,
            [app],
            self._where([f"{app.name}.{self._site.domain}"], paths),
            {name: secrets.token_hex(32) for name in ("CARLOS_ADMIN_TOKEN", "CARLOS_INSTANCE_KEY")},
        )

    def _assemble(
        self,
        base: dict[str, str],
        scopes: list[Configurable],
        boxes: dict[str, str],
        boxes_secrets: dict[str, str],
    ) -> Environment:
        variables, hidden = dict(base), list(boxes_secrets.values())
        for scope in scopes:
            opened = {name: self._vault.unseal(sealed) for name, sealed in scope.secrets.items()}
            variables |= scope.env | opened
            hidden += opened.values()
        if base.get(django.VARIABLE) == django.SETTINGS != variables[django.VARIABLE]:
            # A member who chooses a settings module still gets the box's settings on top of it.
            variables[django.PROJECTS_VARIABLE] = variables[django.VARIABLE]
            variables[django.VARIABLE] = django.SETTINGS
        boxes = boxes | boxes_secrets
        return Environment(
            {name: _expanded(one, boxes) for name, one in variables.items()} | boxes, hidden
        )

    def _base(self, release: Release, folder: Path | None = None) -> dict[str, str]:
        search_path = os.environ.get("PATH", os.defpath)
        base = {
            "PATH": search_path,
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",  # otherwise a crashed app's last lines would be lost
        }
        if release.is_directory:
            build = self._layout.build(release.app_id, release.id)
            own = f"{build.venv}/bin:{build.code}/node_modules/.bin:{build.tools}/bin"
            base["PATH"] = f"{own}:{search_path}:{build.home}/.local/bin"
            base["PYTHONPATH"] = str(self._layout.library)
            if (build.code / "pyproject.toml").exists() and (build.code / "src").exists():
                base["PYTHONPATH"] += f":{folder or build.code}/src"
            base["HOST"] = "127.0.0.1"
        return base

    def _where(self, hosts: list[str], paths: InstancePaths) -> dict[str, str]:
        return {
            "CARLOS_HOST": hosts[0],
            "CARLOS_HOSTS": ",".join(hosts),
            "CARLOS_URL": self._site.url(hosts[0]),
            "CARLOS_REGION": self._site.region,
            "CARLOS_DB": str(paths.database),
            "CARLOS_DATA_DIR": str(paths.data),
        }


def _homes(links: Path) -> dict[str, str]:
    # npm writes a log at each start, which would otherwise make each wake a new snapshot.
    home = f"{links}/home"
    return {"HOME": home, "TMPDIR": f"{links}/tmp", "npm_config_cache": f"{home}/.cache/npm"}


def _defaults(app: App, release: Release) -> dict[str, str]:
    database = {"DATABASE_URL": release.plan.database_url} if app.contract > 1 else {}
    return _NO_BYTECODE | database | release.plan.env


def _expanded(value: str, boxes: dict[str, str]) -> str:
    """Put the box's values in place of $CARLOS_NAME and ${CARLOS_NAME}."""
    if "CARLOS_" not in value:
        return value
    return _REFERENCE.sub(lambda found: boxes.get(found[1] or found[2], found[0]), value)
