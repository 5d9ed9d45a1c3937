"""The variables that a member's code is given."""

import os
import secrets
from pathlib import Path

from carlos.core.blueprint import Blueprint
from carlos.core.records import App, Configurable, Release
from carlos.core.site import Site
from carlos.process import Environment
from carlos.releases import installers
from carlos.system import files
from carlos.system.layout import InstancePaths, Layout
from carlos.system.vault import Vault


class Environments:
    def __init__(self, layout: Layout, site: Site, vault: Vault) -> None:
        self._layout = layout
        self._site = site
        self._vault = vault

    def install_library(self) -> None:
        """Put `carlos.app`, and nothing else of ours, where directory releases can import it."""
        package, copy = Path(__file__).parents[1], self._layout.library / "carlos"
        for name in ("__init__.py", "app.py"):
            content = (package / name).read_bytes()
            if not (copy / name).exists() or (copy / name).read_bytes() != content:
                files.write(copy / name, content)

    def token(self, blueprint: Blueprint) -> str:
        instance = blueprint.instance
        return self._vault.unseal(instance.sealed_admin_token, or_stand_in=instance.key_lost)

    def of_instance(self, blueprint: Blueprint, release: Release, **more: str) -> Environment:
        instance = blueprint.instance
        paths = self._layout.instance(instance.app_id, instance.id)
        key = self._vault.unseal(instance.sealed_instance_key, or_stand_in=instance.key_lost)
        return self._assemble(
            self._base(release, paths) | {"PYTHONDONTWRITEBYTECODE": "1"},
            [blueprint.app, instance],
            self._where(instance.hosts, paths) | more,
            {"CARLOS_ADMIN_TOKEN": self.token(blueprint), "CARLOS_INSTANCE_KEY": key},
        )

    def of_build(self, app: App, release: Release) -> Environment:
        """A build loads the app's settings, so it gets a stand-in for all that they may read."""
        paths = self._layout.build(app.id, release.id).stand_in
        return self._assemble(
            self._base(release, paths) | installers.variables(),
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

    def _base(self, release: Release, paths: InstancePaths) -> dict[str, str]:
        search_path = os.environ.get("PATH", os.defpath)
        base = {
            "PATH": search_path,
            "LANG": "C.UTF-8",
            "HOME": str(paths.scratch),
            "TMPDIR": str(paths.scratch),
            "PYTHONUNBUFFERED": "1",  # or a crashed app's last lines would be lost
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
