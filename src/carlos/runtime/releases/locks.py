"""Translates the lock files that uv does not read into lines of a requirements file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from carlos.runtime.releases import poetry

Table = dict[str, Any]


def pins(lock: Table, code: Path, wanted: list[Requirement], python: Version) -> dict[str, str]:
    """What a poetry.lock or pdm.lock allows of each package, such as `==1.0` or `@ URL`.

    Where it lists several versions, the newest that suits this machine and `wanted` counts.
    """
    here = {"python_version": f"{python.major}.{python.minor}", "python_full_version": str(python)}
    active = (each for each in wanted if not each.marker or each.marker.evaluate(here))
    allowed = {canonicalize_name(each.name): each.specifier for each in active}

    def rank(package: Table) -> tuple[bool, Version]:
        version = Version(package.get("version", "0"))
        return version in allowed.get(canonicalize_name(package["name"]), [version]), version

    suitable = (package for package in lock.get("package", []) if _suits(package, here))
    ordered = sorted(suitable, key=rank)
    return {canonicalize_name(package["name"]): _pin(package, code) for package in ordered}


def from_pipfile_lock(lock: Table, code: Path) -> list[str]:
    lines = index_lines(lock["_meta"].get("sources", []))
    for name, package in lock["default"].items():
        extras = ",".join(package.get("extras", []))
        pin = poetry.location(package, code) or package.get("version", "")
        marker = f" ; {package['markers']}" if package.get("markers") else ""
        lines.append(f"{name}[{extras}] {pin}{marker}{_hashes(package.get('hashes', []))}")
    return lines


def from_pipfile(pipfile: Table, code: Path) -> list[str]:
    """The requirements of a Pipfile that has no lock. Pipenv spells them as its lock does."""
    packages = {
        name: {"version": one} if isinstance(one, str) else one
        for name, one in pipfile.get("packages", {}).items()
    }
    unpinned = {
        name: one | {"version": ""} for name, one in packages.items() if one.get("version") == "*"
    }
    lock = {"_meta": {"sources": pipfile.get("source", [])}, "default": packages | unpinned}
    return from_pipfile_lock(lock, code)


def index_lines(sources: Iterable[Table]) -> list[str]:
    """The options for these package sources.

    The one named pypi is the default index, which is asked last.
    """
    return [
        f"--{'index' if source['name'].lower() == 'pypi' else 'extra-index'}-url {source['url']}"
        for source in sources
        if "url" in source and source.get("priority") != "explicit"
    ]


def _suits(package: Table, here: dict[str, str]) -> bool:
    marker = package.get("markers") or package.get("marker") or ""
    marker = marker.get("main", "") if isinstance(marker, dict) else marker
    pythons = poetry.specifiers(package.get("python-versions", "*"))
    if not any(here["python_full_version"] in SpecifierSet(each) for each in pythons):
        return False
    return not marker or "extra" in marker or Marker(marker).evaluate(here)


def _pin(package: Table, code: Path) -> str:
    place = package | {"ref": package.get("revision")}
    if source := package.get("source"):
        kind = {"directory": "path", "file": "path"}.get(source["type"], source["type"])
        place = {kind: source["url"], "ref": source.get("resolved_reference")}
        place["subdirectory"] = source.get("subdirectory")
    hashes = _hashes(file["hash"] for file in package.get("files", []))
    return poetry.location(place, code) or f"=={package['version']}{hashes}"


def _hashes(hashes: Iterable[str]) -> str:
    return "".join(f" --hash={each}" for each in hashes)
