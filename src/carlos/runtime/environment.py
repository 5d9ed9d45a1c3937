"""The variables that a member's code is given."""

import os
import secrets
from pathlib import Path

from carlos.base import files
from carlos.base.layout import InstancePaths, Layout
from carlos.base.process.launcher import Environment
from carlos.base.vault import Vault
from carlos.model.addresses import Site
from carlos.model.records import App, Configurable, Release
from carlos.model.run_spec import RunSpec
from carlos.model.warmth import read_at_start
from carlos.runtime.releases import installers
from carlos.runtime.templates import PACKAGE

_NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}


class Environments:
    def __init__(self, layout: Layout, site: Site, vault: Vault) -> None:
        self._layout = layout
        self._site = site
        self._vault = vault

    def install_library(self) -> None:
        """Put `carlos.app`, and what a warm start runs, where releases can import them."""
        package, library = Path(__file__).parents[1], self._layout.library
        copies = {library / "carlos" / name: package / name for name in ("__init__.py", "app.py")}
        copies |= {
            library / PACKAGE / path.name: path for path in package.glob("base/sandbox/*.py")
        }
        for copy, original in copies.items():
            if not copy.exists() or copy.read_bytes() != original.read_bytes():
                files.write(copy, original.read_bytes())

    def token(self, spec: RunSpec) -> str:
        instance = spec.instance
        return self._vault.unseal(instance.sealed_admin_token, or_stand_in=instance.key_lost)

    def of_instance(
        self, spec: RunSpec, release: Release, sockets: Path, **more: str
    ) -> Environment:
        instance = spec.instance
        paths = self._layout.instance(instance.app_id, instance.id)
        key = self._vault.unseal(instance.sealed_instance_key, or_stand_in=instance.key_lost)
        return self._assemble(
            self._base(release) | _homes(sockets / "home", sockets / "tmp") | _NO_BYTECODE,
            instance.scopes(spec.app),
            self._where(instance.hosts, paths) | more,
            {"CARLOS_ADMIN_TOKEN": self.token(spec), "CARLOS_INSTANCE_KEY": key},
        )

    def of_template(self, app: App, release: Release) -> Environment:
        """A template's variables: only what Python needs, with no secret or instance's value."""
        return Environment(self._base(release) | _NO_BYTECODE | read_at_start(app.env))

    def of_build(self, app: App, release: Release) -> Environment:
        """A build's variables.

        A build loads the app's settings, so it gets a throwaway value for all that they may read.
        """
        paths = self._layout.build(app.id, release.id).stand_in
        return self._assemble(
            self._base(release) | installers.variables(),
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
        return Environment(variables | boxes | boxes_secrets, hidden)

    def _base(self, release: Release) -> dict[str, str]:
        search_path = os.environ.get("PATH", os.defpath)
        base = {
            "PATH": search_path,
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",  # otherwise a crashed app's last lines would be lost
        }
        if release.is_directory:
            build = self._layout.build(release.app_id, release.id)
            own = [build.venv / "bin", build.code / "node_modules" / ".bin"]
            base["PATH"] = os.pathsep.join([*map(str, own), search_path])
            importable = [self._layout.library]
            if (build.code / "pyproject.toml").exists():
                importable.append(build.code / "src")
            base["PYTHONPATH"] = os.pathsep.join(map(str, importable))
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


def _homes(home: Path, temporary: Path) -> dict[str, str]:
    # npm writes a log at each start, which would otherwise make each wake a new snapshot.
    return {"HOME": str(home), "TMPDIR": str(temporary), "npm_config_cache": f"{home}/.cache/npm"}
