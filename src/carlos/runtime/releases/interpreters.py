"""The Python that a project asks for: one that this machine has, or else uv's download."""

import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version
from uv import find_uv_bin

from carlos.base import progress
from carlos.base.texts import read_text
from carlos.model.errors import BadInput
from carlos.runtime.releases import poetry

_NAMED = re.compile(r"(?:c?python[-@]?)?(\d\.\d+(?:\.\d+)?)", re.IGNORECASE)
_RANGES = (
    ("pyproject.toml", r"""^requires-python\s*=\s*["']([^"']+)"""),
    ("pyproject.toml", r"""^\[tool\.poetry\.dependencies\][^[]*?^python\s*=\s*["']([^"']+)"""),
    ("Pipfile", r"""^python_version\s*=\s*["']([^"']+)"""),
)
_NEEDS_NEWER = re.compile(r"Python\s*`?>=\s*(3\.\d+(?:\.\d+)?)")
_MINORS = range(8, 20)


@dataclass(frozen=True)
class Interpreter:
    path: Path
    version: Version

    @property
    def series(self) -> str:
        return f"{self.version.major}.{self.version.minor}"


OWN = Interpreter(Path(sys.executable), Version(platform.python_version()))


def named_by(code: Path) -> str | None:
    """The version, such as 3.12 or 3.12.1, in a project's .python-version or runtime.txt."""
    for path in filter(Path.is_file, (code / ".python-version", code / "runtime.txt")):
        lines = (line.partition("#")[0].strip() for line in read_text(path).split("\n"))
        # pyenv also takes the name of a virtual environment, which means nothing here.
        if match := _NAMED.match(next(filter(None, lines), "")):
            return match[1]
    return None


def allowed_by(code: Path) -> list[SpecifierSet]:
    """The ranges of versions that a project allows. It needs a version in any one of them."""
    for name, pattern in _RANGES:
        text = read_text(code / name) if (code / name).is_file() else ""
        if match := re.search(pattern, text, re.MULTILINE):
            wanted = f"{match[1]}.*" if re.fullmatch(r"\d\.\d+", match[1]) else match[1]
            try:
                is_standard = pattern.startswith("^requires") and not wanted[0].isdigit()
                return list(
                    map(SpecifierSet, [wanted] if is_standard else poetry.specifiers(wanted))
                )
            except (InvalidSpecifier, ValueError):
                raise BadInput(f"{name} asks for Python {match[1]!r}, which is no range") from None
    return [SpecifierSet()]


def needed_after(output: str, tried: Interpreter) -> SpecifierSet | None:
    """The newer Python that uv's failed install has said the requirements need."""
    needed = max(map(Version, _NEEDS_NEWER.findall(output)), default=tried.version)
    return SpecifierSet(f">={needed}") if needed > tried.version else None


def exactly(version: str, downloads: Path) -> Interpreter:
    """That version, or else another of its series. This blocks."""
    series = ".".join(version.split(".")[:2])
    if version != series:
        try:
            return within([SpecifierSet(f"=={version}")], downloads, version)
        except BadInput:
            progress.tell({"step": f"warning: Python {version} is not to be had; trying {series}"})
    return within([SpecifierSet(f"=={series}.*")], downloads, series)


def within(ranges: list[SpecifierSet], downloads: Path, download: str = "") -> Interpreter:
    """The interpreter in these ranges that is nearest to the box's own. This blocks."""

    def distance(version: Version) -> tuple[int, int]:
        return abs(version.minor - OWN.version.minor), -version.micro

    def suits(version: Version) -> bool:
        return any(version in allowed for allowed in ranges)

    if suits(OWN.version):
        return OWN
    if not (found := [one for one in _installed(downloads) if suits(one.version)]):
        latest = filter(suits, (Version(f"3.{minor}.99") for minor in _MINORS))
        nearest = min(latest, key=distance, default=None)
        _download(download or (f"3.{nearest.minor}" if nearest else str(ranges[-1])), downloads)
        found = [one for one in _installed(downloads) if suits(one.version)]
    if not found:
        raise BadInput(f"there is no Python {ranges[-1]}", "name another in carlos.toml")
    return min(found, key=lambda one: distance(one.version))


def _installed(downloads: Path) -> Iterator[Interpreter]:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    # A shim answers by the directory that it is run in, so pyenv's versions are asked directly.
    places = [place for place in os.get_exec_path() if not place.endswith("/shims")]
    places += map(str, (*pyenv.glob("versions/3*/bin"), *downloads.glob("cpython-*/bin")))
    listing = _uv(
        downloads, "list", "--only-installed", "--output-format=json", PATH=":".join(places)
    )
    for one in json.loads(listing.stdout or "[]"):
        if (one["implementation"], one["variant"]) == ("cpython", "default"):
            yield Interpreter(Path("/", one["path"]).resolve(), Version(one["version"]))


def _download(version: str, downloads: Path) -> None:
    progress.tell({"step": f"downloading Python {version}"})
    options = ("--no-bin", "--no-progress", "--install-dir", str(downloads))
    if (result := _uv(downloads, "install", *options, version)).returncode:
        progress.tell({"output": result.stderr})
        raise BadInput(
            f"the box has no Python {version}, and could not download it",
            'install it there, or name another in carlos.toml, like python = "3.13"',
        )


def _uv(downloads: Path, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    command = [find_uv_bin(), "--cache-dir", str(downloads / ".cache"), "python", *arguments]
    return subprocess.run(
        command, env=os.environ | variables, cwd="/", capture_output=True, text=True
    )
